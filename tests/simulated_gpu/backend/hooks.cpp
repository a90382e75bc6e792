// Tells torch that the simulated kind of device is there.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>

#include "backend.h"

namespace simulated {
namespace {

// What torch asks of every kind.
template <typename Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device(); }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }

  at::Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
};

struct CUDAHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex current_device() const override { return simulated::current_device(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
};

struct XPUHooks : Hooks<at::XPUHooksInterface> {
  bool hasXPU() const override { return true; }
  DeviceIndex getNumGPUs() const override { return device_count(); }
  DeviceIndex current_device() const override { return simulated::current_device(); }
};

struct MPSHooks : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  c10::Allocator* getMPSDeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { TORCH_CHECK(false, "MPS pins no memory."); }
};

// torch looks the hooks up by these names, once, so the library must be loaded before torch is imported.
bool register_hooks() {
  if (kDeviceType == c10::kCUDA) {
    at::CUDAHooksRegistry()->Register("CUDAHooks", [](auto...) { return std::make_unique<CUDAHooks>(); });
  } else if (kDeviceType == c10::kXPU) {
    at::XPUHooksRegistry()->Register("XPUHooks", [](auto...) { return std::make_unique<XPUHooks>(); });
  } else {
    at::MPSHooksRegistry()->Register("MPSHooks", [](auto...) { return std::make_unique<MPSHooks>(); });
  }
  return true;
}

[[gnu::unused]] const bool are_hooks_registered = register_hooks();

}  // namespace
}  // namespace simulated
