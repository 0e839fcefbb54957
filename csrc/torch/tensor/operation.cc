#include "torch/tensor/operation.h"

#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/scope.h"
#include "torch/tensor/training.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

using ir::Value;
using runtime::DoubtPtr;

// The innermost that is no part of another.
thread_local constinit Operation* innermost = nullptr;
// As in runtime::RecordedOp.
thread_local constinit struct {
  uint32_t sizes, buffers;
} touched{};

bool is_known_to_python(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

// PyTorch composes many ops by filling a new tensor and then updating that. If such an op fails,
// its result is to be spoiled, and not left half made.
bool is_scratch(const at::Tensor& tensor, const Value& old, const DoubtPtr& doubt) {
  if (runtime::is_ready(old) || is_known_to_python(tensor)) return false;
  if (doubt && doubt->kind == runtime::Doubt::Kind::Updated) return false;
  // A view in inference mode does not know its base.
  if (tensor.is_inference()) return tensor.storage().use_count() == 1;
  return !tensor.is_view() || !is_known_to_python(tensor._base());
}

// Then there is nothing to keep. But a tensor whose update was dropped has contents that matter.
bool is_spoiled_by(const DoubtPtr& own, const DoubtPtr& cause) {
  using enum runtime::Doubt::Kind;
  return !cause || (own && own->kind != Updated && own->kind != Replaced && covers(own, cause));
}

// The next step uses the weights whether or not this one changed them.
DoubtPtr doubt_after_update(const at::Tensor& tensor, const DoubtPtr& old, const DoubtPtr& cause,
                            bool reads_old) {
  if (in_optimizer_step() || (tensor.requires_grad() && tensor.is_leaf()))
    return reads_old ? old : nullptr;
  return runtime::after_update(old, cause, reads_old);
}

}  // namespace

Operation::Operation(const char* name, c10::DeviceIndex device, const at::Tensor* updated)
    : origin_(in_scope(name)),
      device_(device),
      outer_(innermost),
      is_part_(!runtime::Executor::current().runs_what_is_recorded) {
  if (is_part_) {
    if (outer_ != nullptr) ++outer_->parts_;
    return;
  }
  pass_ = BackwardPass::current();
  doubt_ = pass_ != nullptr ? pass_->doubt() : doubt_of_step();
  if (updated != nullptr && updated->is_privateuseone() && updated->numel() > 0) {
    runtime::Slot& slot = slot_of(updated->storage());
    if (pass_ != nullptr) forget_failed_gradient(slot);
    updated_ = &slot;
  }
  innermost = this;
}

Operation::~Operation() {
  if (is_part_ && outer_ != nullptr) --outer_->parts_;
  innermost = outer_;
}

void Operation::depend_on(const DoubtPtr& doubt) {
  if (doubt && doubt != doubt_ && !is_part_of_step(doubt))
    doubt_ = runtime::either(doubt_, runtime::unexpired(doubt));
}

void Operation::add(Value check) {
  if (is_part_) return runtime::keep(device_, std::move(check));
  doubt_ = runtime::Runtime::get().errors.watch(device_, std::move(check), std::move(doubt_));
}

const DoubtPtr& Operation::cause() {
  if (pass_ != nullptr && doubt_) doubt_ = pass_->absorb(doubt_);
  return doubt_;
}

Value Operation::read(runtime::Slot& slot) {
  Operation* op = innermost;
  if (op == nullptr) return slot.get();
  if (&slot == op->updated_) {
    op->has_read_updated_ = true;
    DoubtPtr own;
    Value value = slot.get(nullptr, &own);
    op->is_updated_sound_ = !own;
    return value;
  }
  DoubtPtr other;
  Value value = slot.get(op->doubt_.get(), &other);
  if (other) op->depend_on(other);
  // The last is the weight, where an op has one.
  if (value && runtime::is_ready(value)) touched.buffers = static_cast<uint32_t>(value->serial) + 1;
  return value;
}

void Operation::write(const at::Tensor& tensor, Value value, bool is_whole) {
  runtime::Slot& slot = slot_of(tensor.storage());
  Operation* op = innermost;
  if (slot.is_captured()) return slot.set(std::move(value));
  TPU_REQUIRE(op != nullptr ? op->parts_ == 0 : runtime::Executor::current().runs_what_is_recorded,
              "a graph that is being captured can only write to its own tensors. Make this one a "
              "buffer of the model, or an argument");
  if (op == nullptr) return slot.set(std::move(value));
  touched.sizes += static_cast<uint32_t>(value.numel());
  const DoubtPtr& cause = op->cause();
  if (!cause && &slot == op->updated_ && op->is_updated_sound_) return slot.set(std::move(value));
  // Or the state that the step makes would have a doubt for ever.
  DoubtPtr kept = cause && is_known_to_pass(cause) ? nullptr : cause;
  const bool reads_old = !is_whole || (&slot == op->updated_ && op->has_read_updated_);
  if (!slot.has_been_written() || (!reads_old && (!cause || slot.failure())))
    return slot.set(std::move(value), std::move(kept));

  DoubtPtr doubt;
  Value old = slot.get(nullptr, &doubt);
  doubt = runtime::unexpired(std::move(doubt));
  if (!old || is_spoiled_by(doubt, cause) || is_scratch(tensor, old, doubt)) {
    doubt = reads_old ? runtime::either(doubt, kept) : kept;
  } else {
    if (old.dtype() != value.dtype() || old.numel() != value.numel())
      old = reinterpret(old, value.dtype(), value.numel());
    value = ir::unless(runtime::Runtime::get().device(slot.device()).flags.of(cause), value, old);
    doubt = doubt_after_update(tensor, doubt, cause, reads_old);
  }
  if (op->pass_ != nullptr) op->pass_->note_written(doubt);
  slot.set(std::move(value), std::move(doubt));
}

void Operation::fill(runtime::Slot& slot, Value value) {
  touched.sizes += static_cast<uint32_t>(value.numel());
  const DoubtPtr cause = innermost != nullptr ? innermost->cause() : nullptr;
  slot.set(std::move(value), cause && is_known_to_pass(cause) ? nullptr : cause);
}

runtime::RecordedOp Operation::summary(uint32_t id) {
  const auto [sizes, buffers] = std::exchange(touched, {});
  return {id, sizes, buffers, c10::GradMode::is_enabled()};
}

void Operation::mark(runtime::Slot& slot, const at::Tensor* updated) {
  if (!cause()) return;
  DoubtPtr doubt = doubt_;
  if (updated != nullptr)
    doubt = doubt_after_update(*updated, runtime::unexpired(slot.doubt()), doubt_, true);
  if (pass_ != nullptr) pass_->note_written(doubt);
  slot.set_doubt(std::move(doubt));
}

}  // namespace tpu::device
