// Tells torch that CUDA is there. Another kind of device registers its own hooks in a file like this.
#include <ATen/detail/CUDAHooksInterface.h>

#include "backend.h"

namespace at {

// torch looks the hooks up by this name, once, so the library must be loaded before torch is imported.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  DeviceIndex deviceCount() const override { return simulated::device_count(); }
  int getNumGPUs() const override { return simulated::device_count(); }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device(); }
  DeviceIndex current_device() const override { return simulated::current_device(); }

  Allocator* getCUDADeviceAllocator() const override { return simulated::device_allocator(); }
  Allocator* getPinnedMemoryAllocator() const override { return simulated::pinned_allocator(); }
  bool isPinnedPtr(const void* pointer) const override { return simulated::is_pinned(pointer); }

  Generator getNewGenerator(DeviceIndex index) const override { return simulated::new_generator(index); }

  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return simulated::default_generator(index);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
