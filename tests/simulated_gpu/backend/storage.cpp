// The operators that deal with memory itself, and so cannot be left to the CPU's kernels.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/set_native.h>
#include <torch/library.h>

#include "host_views.h"

namespace simulated {
namespace {

Tensor empty(
    c10::IntArrayRef sizes,
    std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>,
    std::optional<Device> device,
    std::optional<bool> pin_memory,
    std::optional<at::MemoryFormat> format) {
  check_not_forked();
  check_type(c10::dtype_or_default(dtype));
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(kDeviceType));
  return at::detail::empty_generic(
      sizes, device_allocator(), c10::DispatchKeySet(kDenseKey), c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>,
    std::optional<Device> device,
    std::optional<bool>) {
  check_not_forked();
  check_type(c10::dtype_or_default(dtype));
  c10::DeviceGuard guard(device.value_or(kDeviceType));
  return at::detail::empty_strided_generic(
      sizes, strides, device_allocator(), c10::DispatchKeySet(kDenseKey), c10::dtype_or_default(dtype));
}

void copy_now(const Tensor& destination, const Tensor& source) {
  HostViews views(is_on_device(source) ? source.device() : destination.device());
  views.to_host(destination).copy_(views.to_host(source));
}

Tensor& copy(Tensor& destination, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (destination.is_meta() || destination.numel() == 0) {
    return destination;
  }
  InsideKernel inside;
  check_not_forked();
  bool is_upload = source.is_cpu(), is_download = destination.is_cpu();
  // A real one allows these, but does not keep the host's memory alive or unchanged until they are done.
  TORCH_CHECK(
      kDeviceType != c10::kMPS || !non_blocking || !(is_upload || is_download),
      "A non-blocking copy between the host and MPS is not safe.");
  bool is_to_pinned = is_download && is_pinned(destination.const_data_ptr());
  if ((is_upload || is_download) && !non_blocking) {
    wait_for_device(Wait::kHidden, "a blocking copy between the host and the device");
  } else if (is_download && !is_to_pinned) {
    wait_for_device(Wait::kExplicit, "a copy to memory that is not pinned");
  } else {
    note_kernel_launch();
  }
  if (is_upload) {
    finish_downloads_into(source);
  }
  if (is_capturing()) {
    keep_unchanged_by_capture(destination.storage());
    add_to_graph([to = destination.tensor_data(), from = source.tensor_data()] { copy_now(to, from); });
  }
  if (is_to_pinned && non_blocking && !is_capturing()) {
    queue_download(destination, HostViews(source.device()).to_host(source));
  } else {
    copy_now(destination, source);
  }
  return destination;
}

// `Tensor.set_` in its four forms. torch's code for the CPU only changes what the tensor points at.

Tensor& set_to_part_of_storage(
    Tensor& tensor, at::Storage storage, int64_t offset, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  return at::native::set_storage_cpu_(tensor, std::move(storage), offset, sizes, strides);
}

Tensor& set_to_storage(Tensor& tensor, at::Storage storage) {
  return at::native::set_(tensor, std::move(storage));
}

Tensor& set_to_nothing(Tensor& tensor) { return tensor.set_(tensor.new_empty({0})); }

// With one queue for all streams, memory is never reused too early.
void record_stream(Tensor&, c10::Stream) {}

}  // namespace

extern "C" void register_storage_operators() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", kDenseKey, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("set_", set_to_nothing);
  library.impl("set_.source_Storage", set_to_storage);
  library.impl("set_.source_Storage_storage_offset", set_to_part_of_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("record_stream", record_stream);
}

}  // namespace simulated
