// The one kernel behind nearly every operator: check what a GPU would check, then run the CPU's kernel.
#include <set>

#include "host_views.h"

namespace simulated {
namespace {

using c10::IValue;
using c10::OperatorHandle;
using Arguments = std::vector<IValue>;

void for_each_tensor(const IValue& value, const std::function<void(const Tensor&)>& visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    for (const IValue& item : value.toListRef()) {
      for_each_tensor(item, visit);
    }
  }
}

bool is_collective(const OperatorHandle& op) { return op.schema().name().starts_with("c10d::"); }

// The indices of `tensor[indices]`, which may lie on the host.
bool is_index_list(const IValue& value) { return value.isOptionalTensorList(); }

// The device that the operator runs on. Its tensors must all be there, apart from indices and from CPU
// scalars that it only reads.
Device check_one_device(const OperatorHandle& op, const Arguments& arguments) {
  std::optional<Device> found;
  auto check = [&](Device device) {
    TORCH_CHECK(
        !found || *found == device,
        "Expected all tensors to be on the same device, but found ", *found, " and ", device, " in ",
        op.schema().name());
    found = device;
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const IValue& argument = arguments[i];
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    bool is_written = alias != nullptr && alias->isWrite();
    if (argument.isDevice()) {
      check(with_index(argument.toDevice()));
    }
    for_each_tensor(argument, [&](const Tensor& tensor) {
      bool is_scalar = argument.isTensor() && tensor.dim() == 0 && !is_written;
      if (!tensor.is_cpu() || !(is_scalar || is_index_list(argument))) {
        check(tensor.device());
      }
    });
  }
  // Only a generator can bring an operator here without any tensor on the device.
  TORCH_CHECK(found && !found->is_cpu(), "Expected a 'cpu' device type for generator");
  return *found;
}

// Whether the host needs values from the device: as the result, or to know the result's shape.
bool has_to_wait(const OperatorHandle& op, const Arguments& arguments) {
  const std::string& name = op.schema().name();
  if (arguments.size() > 1 && is_index_list(arguments[1])) {
    bool has_mask = false, has_host_index = false;
    for_each_tensor(arguments[1], [&](const Tensor& index) {
      has_mask |= index.scalar_type() == at::kBool;
      has_host_index |= index.is_cpu();
    });
    bool fills_with_scalar = arguments.size() > 2 && arguments[2].isTensor() &&
        arguments[2].toTensor().is_cpu();  // `tensor[mask] = 0` becomes `masked_fill_`.
    return has_host_index || (has_mask && !fills_with_scalar);
  }
  if (name == "aten::repeat_interleave") {
    return arguments.back().isNone();  // Its `output_size`.
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

bool is_generator(const c10::Argument& argument) {
  auto optional = argument.type()->castRaw<c10::OptionalType>();
  return optional != nullptr && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

Arguments run_cpu_kernel(const OperatorHandle& op, Arguments stack, Device device) {
  HostViews views(device);
  for (size_t i = 0; i < stack.size(); ++i) {
    if (stack[i].isDevice()) {
      stack[i] = Device(c10::kCPU);
    } else if (is_generator(op.schema().arguments()[i])) {
      stack[i] = host_generator(stack[i].toOptional<at::Generator>(), device);
    } else {
      stack[i] = map_tensors(stack[i], [&](const Tensor& tensor) { return views.to_host(tensor); });
    }
  }
  op.callBoxed(stack);
  views.apply_resizes();
  for (IValue& result : stack) {
    result = map_tensors(result, [&](const Tensor& tensor) { return views.to_device(tensor); });
  }
  return stack;
}

// A graph remembers where device tensors lie, but only the values that CPU scalars had at the capture.
Arguments frozen(Arguments values) {
  for (IValue& value : values) {
    value = map_tensors(value, [](const Tensor& tensor) {
      return tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone()
                                                                                   : tensor.tensor_data();
    });
  }
  return values;
}

std::vector<Tensor> tensors_in(const Arguments& values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values) {
    for_each_tensor(value, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

// Runs the operator, and has each replay run it again and put its results in the same memory.
Arguments capture(const OperatorHandle& op, const Arguments& arguments, Device device) {
  for (const Tensor& tensor : tensors_in(arguments)) {
    keep_unchanged_by_capture(tensor.storage());
  }
  Arguments results = run_cpu_kernel(op, arguments, device);
  add_to_graph([op, device, arguments = frozen(arguments), outputs = tensors_in(frozen(results))] {
    std::vector<Tensor> fresh = tensors_in(run_cpu_kernel(op, arguments, device));
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].is_alias_of(fresh[i])) {
        outputs[i].copy_(fresh[i]);
      }
    }
  });
  return results;
}

void run_operator(const OperatorHandle& op, torch::jit::Stack* stack) {
  InsideKernel inside;
  check_not_forked();
  Arguments arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Device device = check_one_device(op, arguments);
  if (is_collective(op)) {
    for (const Tensor& tensor : tensors_in(arguments)) {
      TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    }
  } else if (has_to_wait(op, arguments)) {
    wait_for_device(Wait::kHidden, op.schema().name());
  }
  if (op.schema().name() != "aten::_local_scalar_dense") {  // `item()` leaves the device idle.
    note_kernel_launch();
  }
  Arguments results = is_capturing() ? capture(op, arguments, device) : run_cpu_kernel(op, arguments, device);
  stack->insert(stack->end(), results.begin(), results.end());
}

// kernels.py has this one.
const std::string kFusedDropout = "aten::native_dropout";

// torch builds these from other operators, in another way for each device, and so with other rounding.
const std::set<std::string> kComposedByDevice = {"aten::convolution", "aten::convolution_backward"};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void register_kernel(const OperatorHandle& op, c10::DispatchKey key) {
  auto kernel = c10::KernelFunction::makeFromBoxedFunction<&run_operator>();
  auto registration = c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "simulated device");
  new c10::RegistrationHandleRAII(std::move(registration));  // It lasts as long as the process.
}

}  // namespace

// Gives the device each operator that the CPU has, unless storage.cpp has. The collectives have a kernel
// already, which needs NCCL. It is replaced, and torch's warning about that is dropped.
extern "C" void register_operators() {
  IgnoreWarnings ignore;
  c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.name == kFusedDropout) {
      continue;
    }
    auto has_kernel = [&](c10::DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    bool runs_on_cpu = has_kernel(c10::DispatchKey::CPU) || kComposedByDevice.contains(name.name);
    if (runs_on_cpu && (is_collective(*op) || !has_kernel(kDenseKey))) {
      register_kernel(*op, kDenseKey);
    }
    if (has_kernel(c10::DispatchKey::SparseCPU) && !has_kernel(kSparseKey)) {
      register_kernel(*op, kSparseKey);
    }
  }
}

}  // namespace simulated
