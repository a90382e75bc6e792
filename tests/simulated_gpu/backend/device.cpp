// The current device, streams and events, as torch's device-independent code asks for them.
// All streams share one queue, so races between streams cannot be seen.
#include <pthread.h>

#include "backend.h"

namespace simulated {
namespace {

thread_local DeviceIndex current_index = 0;
DeviceIndex visible_devices = 1;
bool is_forked = false;

struct Event {
  int64_t position = 0;  // In the queue, when the event was recorded.
};

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  DeviceIndex deviceCount() const noexcept override { return visible_devices; }
  Device getDevice() const override { return Device(kDeviceType, current_index); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < visible_devices, "invalid device ordinal: ", device);
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    current_index = with_index(device).index();
  }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, with_index(device));
  }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream&) const override { return poll(queue_position()); }
  bool isStreamCapturing(const c10::Stream&) const override { return is_capturing(); }

  void synchronizeStream(const c10::Stream&) const override {
    wait_for_device(Wait::kHidden, "Stream.synchronize");
  }

  void synchronizeDevice(DeviceIndex) const override { wait_for_device(Wait::kExplicit, "synchronize"); }

  void record(void** event, const c10::Stream&, DeviceIndex, c10::EventFlag) const override {
    if (*event == nullptr) {
      *event = new Event();
    }
    static_cast<Event*>(*event)->position = queue_position();
  }

  void block(void*, const c10::Stream&) const override {}
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  bool queryEvent(void* event) const override {
    return event == nullptr || poll(static_cast<Event*>(event)->position);
  }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      wait_until(static_cast<Event*>(event)->position, Wait::kExplicit, "Event.synchronize");
    }
  }
};

const c10::impl::DeviceGuardImplRegistrar guard_registration(kDeviceType, new DeviceGuard());

}  // namespace

DeviceIndex device_count() { return visible_devices; }

DeviceIndex current_device() { return current_index; }

Device with_index(Device device) {
  return device.has_index() ? device : Device(kDeviceType, current_index);
}

void check_not_forked() {
  TORCH_CHECK(!is_forked, "Cannot re-initialize ", kDeviceType, " in forked subprocess.");
}

extern "C" {

void set_device_count(int count) { visible_devices = std::min<int>(count, kMaxDevices); }

// A process that has used the device cannot pass it on to a forked child, such as a loader's worker.
void forbid_use_after_fork() {
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
}

}  // extern "C"
}  // namespace simulated
