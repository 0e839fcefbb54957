#include "torch/dispatch/recording.h"

#include <c10/util/thread_name.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/operation.h"

namespace tpu::device {
namespace {

class ThreadIdentity {
 public:
  ThreadIdentity() = default;
  ThreadIdentity(const ThreadIdentity&) = delete;
  ThreadIdentity& operator=(const ThreadIdentity&) = delete;
  ~ThreadIdentity() { runtime::end_recorder(own_); }

  runtime::Recorder in_pass(int pass) {
    // Between passes, autograd's own threads run the callbacks of the pass that has just ended.
    if (pass < 0) return is_autograd_thread_ ? latest_ : own_;
    // One of its threads serves the passes of several callers in turn.
    auto& [known, recorder] = passes_[pass % passes_.size()];
    if (std::exchange(known, pass + 1) != pass + 1) {
      const auto node = torch::autograd::get_current_node();
      recorder = node ? node->thread_id() : own_;
    }
    return latest_ = recorder;
  }

 private:
  const runtime::Recorder own_ = at::RecordFunction::currentThreadId();
  const bool is_autograd_thread_ = c10::getThreadName().starts_with("pt_autograd");
  runtime::Recorder latest_ = own_;
  std::array<std::pair<int, runtime::Recorder>, 64> passes_{};
};

std::atomic<bool> autograd_has_threads{true};

}  // namespace

BackwardOnThisThread::BackwardOnThisThread()
    : was_enabled_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  static std::once_flag first;
  std::call_once(first, [] {
    if (runtime::Runtime::get().started()) return;
    autograd_has_threads = false;
    without_devices(
        [] { torch::autograd::Engine::get_default_engine().initialize_device_threads_pool(); });
  });
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

BackwardOnThisThread::~BackwardOnThisThread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_enabled_);
}

runtime::Recorder identify_recorder() {
  thread_local ThreadIdentity identity;
  return identity.in_pass(torch::autograd::get_current_graph_task_id());
}

void finish_op(c10::DeviceIndex device, uint32_t op) {
  translate_errors([&] { runtime::finish_op(device, Operation::summary(op)); });
}

void finish_fragment(c10::DeviceIndex device, int32_t nodes) {
  // Beyond the numbers of all other ops.
  constexpr uint32_t kFirstOp = 1 << 21;
  constexpr int32_t kNodesOfAnOp = 8;
  for (int32_t node = 0; node <= nodes; node += kNodesOfAnOp)
    finish_op(device, kFirstOp + nodes - node);
}

// Each takes its tasks in order, so it is enough to give it one that holds nothing of Python's.
void wait_for_autograd_threads() {
  if (!autograd_has_threads) return;
  const c10::InferenceMode inference(false);
  for (int device = 0; device < device_count(); ++device) {
    const at::Tensor x =
        empty({0}, c10::kFloat, static_cast<c10::DeviceIndex>(device)).requires_grad_();
    try {
      torch::autograd::grad({x.alias()}, {x}, {x.detach()});
    } catch (const c10::Error&) {
      return;  // The threads stayed in the parent of a fork.
    }
  }
}

void cut_all(runtime::Recorder recorder) {
  if (!runtime::Runtime::get().started() || runtime::Runtime::get().in_bad_fork()) return;
  for (int device = 0; device < device_count(); ++device) {
    translate_errors([&] { runtime::cut(device, recorder); });
  }
}

}  // namespace tpu::device
