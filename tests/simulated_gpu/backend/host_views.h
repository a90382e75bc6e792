// Lets a CPU kernel work on device tensors, through CPU tensors that look at the same memory.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include "backend.h"

namespace simulated {

// `value` with `change` applied to each tensor in it, also in lists and in lists of lists.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? change(value.toTensor()) : value;
  }
  if (!value.isList() || value.isIntList()) {
    return value;
  }
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    changed.push_back(map_tensors(item, change));
  }
  return changed;
}

// The views for one call of a kernel. Tensors that are the same, or share memory, have views that do too.
class HostViews {
 public:
  explicit HostViews(Device device) : device_(device) {}

  // A CPU tensor on a device tensor's memory. Any other tensor is returned as it is.
  Tensor to_host(const Tensor& tensor) {
    if (!is_on_device(tensor)) {
      return tensor;
    }
    for (const auto& [original, view] : tensors_) {
      if (original.is_same(tensor)) {
        return view;
      }
    }
    Tensor view = tensor.is_sparse()
        ? sparse_like(tensor, c10::DispatchKey::SparseCPU, &HostViews::to_host)
        : dense_like(tensor, host_storage(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU));
    tensors_.emplace_back(tensor, view);
    return view;
  }

  // The device tensor for a kernel's result: one of its arguments, a view of one, or a new tensor.
  Tensor to_device(const Tensor& result) {
    for (const auto& [original, view] : tensors_) {
      if (view.is_same(result)) {
        return original;
      }
    }
    if (result.is_sparse()) {
      return sparse_like(result, kSparseKey, &HostViews::to_device);
    }
    for (const auto& [original, view] : tensors_) {
      if (!view.is_sparse() && view.is_alias_of(result)) {
        // A view takes its base's keys, which say among other things whether it is an inference tensor.
        c10::Storage storage = original.storage();
        return dense_like(result, c10::TensorImpl::VIEW, std::move(storage), original.key_set());
      }
    }
    check_type(result.scalar_type());
    return dense_like(result, copy_to_device(result.storage()), c10::DispatchKeySet(kDenseKey));
  }

  // Kernels write straight into device memory, unless they resize a view. This carries that over.
  void apply_resizes() {
    for (const auto& [original, view] : storages_) {
      if (view.data() != original.data()) {
        resize_storage(original.unsafeGetStorageImpl(), view.nbytes());
        std::memcpy(original.mutable_data(), view.data(), view.nbytes());
      }
    }
    for (const auto& [original, view] : tensors_) {
      if (original.is_sparse()) {
        copy_sparse_parts(view, original, &HostViews::to_device);
      } else if (!has_same_geometry(view, original)) {
        copy_geometry(view, original);
      }
    }
  }

 private:
  using Convert = Tensor (HostViews::*)(const Tensor&);

  c10::Storage host_storage(const c10::Storage& storage) {
    for (const auto& [original, view] : storages_) {
      if (original.is_alias_of(storage)) {
        return view;
      }
    }
    // The view keeps the memory alive, since a collective goes on using it after its kernel returns.
    auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    c10::DataPtr memory(storage.mutable_data(), new c10::Storage(storage), release, c10::kCPU);
    c10::Storage view({}, storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), /*resizable=*/true);
    storages_.emplace_back(storage, view);
    return view;
  }

  c10::Storage copy_to_device(const c10::Storage& storage) {
    c10::DeviceGuard guard(device_);
    c10::Storage copy({}, storage.nbytes(), device_allocator(), /*resizable=*/true);
    std::memcpy(copy.mutable_data(), storage.data(), storage.nbytes());
    return copy;
  }

  // A tensor with the type and shape of `model`. The other arguments go to TensorImpl's constructor.
  template <typename... Arguments>
  static Tensor dense_like(const Tensor& model, Arguments&&... arguments) {
    Tensor tensor =
        at::detail::make_tensor<c10::TensorImpl>(std::forward<Arguments>(arguments)..., model.dtype());
    copy_geometry(model, tensor);
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    return tensor;
  }

  static bool has_same_geometry(const Tensor& first, const Tensor& second) {
    return first.sizes() == second.sizes() && first.strides() == second.strides() &&
        first.storage_offset() == second.storage_offset();
  }

  static void copy_geometry(const Tensor& from, const Tensor& to) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  }

  Tensor sparse_like(const Tensor& model, c10::DispatchKey key, Convert convert) {
    c10::DeviceGuard guard(device_);
    Tensor tensor = at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), model.dtype());
    copy_sparse_parts(model, tensor, convert);
    return tensor;
  }

  void copy_sparse_parts(const Tensor& from, const Tensor& to, Convert convert) {
    auto* source = static_cast<at::SparseTensorImpl*>(from.unsafeGetTensorImpl());
    auto* target = static_cast<at::SparseTensorImpl*>(to.unsafeGetTensorImpl());
    bool allowed_changes = target->allow_tensor_metadata_change();
    target->set_allow_tensor_metadata_change(true);
    target->raw_resize_(source->sparse_dim(), source->dense_dim(), source->sizes());
    target->set_indices_and_values_unsafe(
        (this->*convert)(source->indices()), (this->*convert)(source->values()));
    target->set_coalesced(source->coalesced());
    target->set_allow_tensor_metadata_change(allowed_changes);
  }

  Device device_;
  std::vector<std::pair<Tensor, Tensor>> tensors_;  // Each on the device, then its view.
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

}  // namespace simulated
