// Devices, streams and events. A device runs its programs in order, so its streams are names
// for one queue, and no stream ever has to wait for another.
#include "torch/device/guard.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>

#include <chrono>
#include <future>

#include "host/interrupt.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "torch/dispatch/registration.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/tape.h"

namespace tpu::device {
namespace {

using Clock = std::chrono::steady_clock;

thread_local c10::DeviceIndex current = 0;
thread_local std::array<c10::StreamId, runtime::kMostDevices> current_streams{};
thread_local bool hides_devices = false;
std::atomic<c10::StreamId> next_stream{1};

// Recording cuts the graph only if the event is timed. Otherwise the cut waits until somebody
// asks, as the autograd engine records events that nobody reads.
class Event {
 public:
  Event(int device, bool timed) : device_(device) {
    if (!timed) return;
    const auto promise = std::make_shared<std::promise<Clock::time_point>>();
    time_ = promise->get_future();
    const auto stamp = [promise] { promise->set_value(Clock::now()); };
    launch() ? launch()->on_finish(stamp) : stamp();
  }

  bool finished() { return !launch() || launch()->finished(); }
  void wait() {
    if (!launch()) return;
    host::interruptibly([this] { launch()->await(); });
    runtime::Runtime::get().device(device_).queue.raise_failure();
    runtime::Runtime::get().errors.raise_unreported({device_, launch()->number()});
  }
  Clock::time_point time() const { return time_.get(); }

 private:
  const runtime::LaunchPtr& launch() {
    if (!launch_) {
      if (runtime::Runtime::get().started()) runtime::cut(device_);
      launch_ = runtime::Runtime::get().device(device_).queue.newest();
    }
    return *launch_;
  }

  int device_;
  std::optional<runtime::LaunchPtr> launch_;
  std::shared_future<Clock::time_point> time_;
};

Event& event_at(void* handle) { return *static_cast<Event*>(handle); }

c10::Stream stream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kTpu, resolve_device(device.index())}, id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kTpu; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(hides_devices ? 0 : device_count());
  }
  c10::Device getDevice() const override { return {kTpu, current_device()}; }
  void setDevice(c10::Device device) const override { current = resolve_device(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    const int device = resolve_device(index);  // NOLINT(bugprone-signed-char-misuse)
    if (runtime::Runtime::get().started()) translate_errors([&] { runtime::synchronize(device); });
  }
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (size_t dtype = 0; dtype < ir::kDTypes.size(); ++dtype) {
      capability.capability_data.capability_bits |=
          uint64_t{1} << static_cast<unsigned>(to_scalar_type(static_cast<ir::DType>(dtype)));
    }
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams.at(resolve_device(device.index())));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return stream(device, next_stream++);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return stream(device, next_stream++);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(
        next.device(),
        std::exchange(current_streams.at(resolve_device(next.device_index())), next.id()));
  }
  bool queryStream(const c10::Stream& queue) const override {
    return !runtime::Runtime::get().started() ||
           translate_errors([&] { return runtime::is_idle(resolve_device(queue.device_index())); });
  }
#if __has_include(<ATen/core/GraphImplInterface.h>)
  bool isStreamCapturing(const c10::Stream& /*queue*/) const override {
    return Tape::current() != nullptr && Tape::current()->purpose == Tape::Purpose::Graph;
  }
#endif
  void synchronizeStream(const c10::Stream& queue) const override {
    synchronizeDevice(queue.device_index());
  }

  void record(void** event, const c10::Stream& queue, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    const bool timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    void* recorded = translate_errors([&] { return new Event(queue.device_index(), timed); });
    destroyEvent(std::exchange(*event, recorded), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    if (!runtime::Runtime::get().in_bad_fork()) delete static_cast<Event*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*queue*/) const override {}
  bool queryEvent(void* event) const override {
    return event == nullptr || translate_errors([&] { return event_at(event).finished(); });
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) translate_errors([&] { event_at(event).wait(); });
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "both events must be recorded first");
    return std::chrono::duration<double, std::milli>(event_at(end).time() - event_at(start).time())
        .count();
  }
};

}  // namespace

int device_count() noexcept { return runtime::Runtime::get().numbering.indices().count; }

c10::DeviceIndex current_device() {
  const int own = runtime::Runtime::get().numbering.indices().own;
  return own < 0 ? current : static_cast<c10::DeviceIndex>(own);
}

c10::DeviceIndex resolve_device(c10::DeviceIndex index) {
  if (index < 0) return current_device();
  TORCH_CHECK(index < device_count(), "invalid device ordinal: there is no tpu:", +index, " among ",
              device_count(),
              " device(s). On the CPU platform, TORCH_TPU_CPU_DEVICES sets how many there are");
  return runtime::Runtime::get().numbering.indices().own < 0 ? index : current_device();
}

void without_devices(void (*body)()) {
  hides_devices = true;
  const auto reveal = c10::make_scope_exit([] { hides_devices = false; });
  body();
}

void register_guard() { c10::impl::registerDeviceGuard(kTpu, new Guard); }

}  // namespace tpu::device
