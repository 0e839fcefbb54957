#include "runtime/runtime.h"

#include <pthread.h>

namespace tpu::runtime {

std::atomic<Runtime*> Runtime::instance_{nullptr};

Runtime::Runtime() {
  for (int index = 0; index < kMostDevices; ++index)
    devices_[index] = std::make_unique<Device>(index, diagnostics.timeline);
}

Runtime& Runtime::create() {
  static Runtime& only = *new Runtime;
  instance_ = &only;
  return only;
}

Runtime::State::State(Runtime& runtime)
    : backend(runtime.platforms.start(runtime.numbering.placement())),
      cache(runtime.platforms, backend, runtime.diagnostics) {}

// One thread tries at a time. If it fails, as with a wrong setting, the next tries for itself.
Runtime::State& Runtime::start() {
  while (starting_.exchange(true)) starting_.wait(true);
  const std::shared_ptr<void> finish(nullptr, [this](void*) {
    starting_ = false;
    starting_.notify_all();
  });
  if (!started()) {
    // Starting may change the variables from which the numbering follows.
    const Numbering::Indices indices = numbering.indices();
    auto* state = new State(*this);
    numbering.settle(indices);
    state_ = state;
    pthread_atfork(nullptr, nullptr, [] { get().forked_ = true; });
  }
  return *state_;
}

PJRT_Device* Runtime::pjrt_device(int index) {
  const std::span devices = backend().client.devices();
  if (numbering.indices().own >= 0) index = 0;
  TPU_REQUIRE(index >= 0 && index < std::ssize(devices), "there is no device tpu:", index, "; the ",
              backend().name, " plugin found ", devices.size());
  return devices[index];
}

std::string Runtime::platform_name() {
  return started() ? state_.load()->backend.name : platform::Platforms::chosen_name();
}

void Runtime::become_rank(const platform::Placement& placement, int current) {
  if (started()) {
    const auto [count, own] = numbering.indices();
    TPU_REQUIRE(own >= 0 || !state_.load()->backend.has_claimed_devices,
                "this process has already taken the chips of its host for itself. Call "
                "torch.distributed.init_process_group before the first tensor on \"tpu\"");
    if (own >= 0 || count > 1) return;
  }
  numbering.place(placement, current);
}

pjrt::Options Runtime::compiler_flags(const pjrt::Options& own) const {
  const std::scoped_lock lock(flags_mutex_);
  pjrt::Options flags = compiler_flags_;
  flags.insert(flags.end(), own.begin(), own.end());
  return flags;
}

void Runtime::set_compiler_flags(pjrt::Options flags) {
  const std::scoped_lock lock(flags_mutex_);
  compiler_flags_ = std::move(flags);
}

EagerMode Runtime::eager_mode() {
  EagerMode mode = eager_mode_.load(std::memory_order_relaxed);
  if (mode != kUnread) return mode;
  eager_mode_.compare_exchange_strong(mode, settings::eager_mode());
  return eager_mode_;
}

}  // namespace tpu::runtime
