// The device's generators. Each wraps a CPU generator, which is what the CPU's kernels draw from.
#include <ATen/CPUGeneratorImpl.h>

#include "backend.h"

namespace simulated {
namespace {

struct DeviceGenerator final : c10::GeneratorImpl {
  DeviceGenerator(Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(kDenseKey)), host(std::move(host)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }

  DeviceGenerator* clone_impl() const override { return new DeviceGenerator(device_, host.clone()); }

  at::Generator host;
};

auto& default_generators = *new std::array<at::Generator, kMaxDevices>();
bool shares_host_rng = false;

}  // namespace

at::Generator new_generator(DeviceIndex index) {
  Device device = with_index(Device(kDeviceType, index));
  return at::make_generator<DeviceGenerator>(device, at::detail::createCPUGenerator());
}

const at::Generator& default_generator(DeviceIndex index) {
  return default_generators.at(index < 0 ? current_device() : index);
}

// The CPU generator that stands in for an operator's `generator` argument.
at::Generator host_generator(const std::optional<at::Generator>& given, Device device) {
  if (!given && shares_host_rng) {
    return at::detail::getDefaultCPUGenerator();
  }
  const at::Generator& generator = given ? *given : default_generator(device.index());
  TORCH_CHECK(
      generator.device().type() == kDeviceType,
      "Expected a '", kDeviceType, "' device type for generator but found '", generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->host;
}

extern "C" {

// Python makes the default generators, as it has no other way to get a `torch.Generator` for them.
void set_default_generator(c10::GeneratorImpl* generator) {
  auto owner = c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator);
  default_generators.at(generator->device().index()) = at::Generator(owner);
}

void share_host_rng(bool shares) { shares_host_rng = shares; }

}  // extern "C"
}  // namespace simulated
