#include "torch/tensor/recomputation.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include <unordered_set>

#include "ir/build/builder.h"
#include "runtime/buffer.h"
#include "torch/tensor/allocator.h"

namespace tpu::device {
namespace {

// It holds no value, since that would keep buffers alive and from being donated.
struct Pass {
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> latest_gradient;
  std::unordered_set<const c10::StorageImpl*> recomputed;
};
thread_local Pass pass;

bool in_backward_pass() { return torch::autograd::get_current_graph_task_id() >= 0; }

}  // namespace

// A backward pass runs with gradients off, and a recomputation turns them on.
void note_write(const c10::Storage& storage) {
  if (!in_backward_pass()) return;
  if (c10::GradMode::is_enabled()) {
    if (pass.latest_gradient && !pass.latest_gradient->expired())
      pass.recomputed.insert(storage.unsafeGetStorageImpl());
    return;
  }
  pass.latest_gradient = storage.getWeakStorageImpl();
  if (!pass.recomputed.empty()) pass.recomputed.clear();
}

ir::Value hold_back_if_recomputing(const c10::Storage& storage, ir::Value contents) {
  if (!in_backward_pass() || !c10::GradMode::is_enabled() || !pass.latest_gradient ||
      pass.recomputed.contains(storage.unsafeGetStorageImpl())) {
    return contents;
  }
  const c10::Storage gradient(pass.latest_gradient->lock());
  if (!gradient || gradient.device() != storage.device()) return contents;
  const ir::Value anchor = slot_of(gradient).get();
  return anchor && !runtime::is_ready(anchor) ? ir::after(contents, anchor) : contents;
}

}  // namespace tpu::device
