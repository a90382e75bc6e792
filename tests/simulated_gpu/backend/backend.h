// A device back end for a CPU-only torch. Its memory is host memory and its kernels are the CPU's,
// but it keeps a GPU's rules on mixing devices and on waiting. This header is what the files share.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <functional>

namespace simulated {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;

// The kind of device that is simulated: "cuda", "xpu" or "mps". run.py sets the variable.
inline const c10::DeviceType kDeviceType = Device(std::getenv("SIMULATED_DEVICE")).type();
inline const c10::DispatchKey kDenseKey = c10::computeDispatchKey({}, at::kStrided, Device(kDeviceType));
inline const c10::DispatchKey kSparseKey = c10::computeDispatchKey({}, at::kSparse, Device(kDeviceType));

constexpr DeviceIndex kMaxDevices = 8;

inline bool is_on_device(const Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kDeviceType;
}

// No Apple GPU has float64, and the Intel GPU that is simulated is one of those without.
inline void check_type(at::ScalarType type) {
  bool is_double = type == at::kDouble || type == at::kComplexDouble;
  TORCH_CHECK_TYPE(!is_double || kDeviceType == c10::kCUDA, kDeviceType, " doesn't support float64.");
}

// Kernels hold one of these, to hide their inner calls from autograd, autocast, Python and the profiler.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard guard{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard not_profiled;
};

// device.cpp
DeviceIndex device_count();
DeviceIndex current_device();
Device with_index(Device device);
void check_not_forked();

// memory.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* pointer);
void resize_storage(c10::StorageImpl* storage, size_t nbytes);

// queue.cpp
enum class Wait {
  kHidden,    // The operator does not say that it waits. `set_sync_debug_mode` reports these.
  kExplicit,  // A call of `synchronize`.
};
void note_kernel_launch();
void queue_download(const Tensor& destination, const Tensor& values);
void finish_downloads_into(const Tensor& destination);
int64_t queue_position();
bool poll(int64_t position);
void wait_until(int64_t position, Wait kind, const std::string& cause);
void wait_for_device(Wait kind, const std::string& cause);

// random.cpp
at::Generator new_generator(DeviceIndex index);
const at::Generator& default_generator(DeviceIndex index);
at::Generator host_generator(const std::optional<at::Generator>& given, Device device);

// graphs.cpp
bool is_capturing();
void keep_unchanged_by_capture(const c10::Storage& storage);
void add_to_graph(std::function<void()> kernel);

}  // namespace simulated
