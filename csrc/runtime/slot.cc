#include "runtime/slot.h"

#include "runtime/backend.h"
#include "runtime/executors/capture.h"
#include "runtime/executors/dry_run.h"

namespace tpu::runtime {
namespace {

struct List {
  Slot* first = nullptr;
  Slot* last = nullptr;
};

// Nothing that waits or takes Python's lock may run under this one.
SpinLock mutex;
std::array<List, kMostDevices> pending;
uint64_t uses = 0;

bool is_pending(const ir::Value& value) { return value && value->op != ir::Op::Data; }

}  // namespace

Slot::Slot(int device)
    : device_(device), captured_(Capture::current() != nullptr), dry_run_(DryRun::number()) {}

Slot::~Slot() {
  ir::Value old;
  const std::scoped_lock lock(mutex);
  old = exchange({});
}

bool Slot::is_writable() const {
  return DryRun::current() == nullptr || dry_run_ == DryRun::number();
}

void Slot::require_writable() const {
  TPU_REQUIRE(is_writable(),
              "a step that is being planned cannot write to a real tensor. Give it to plan as an "
              "argument, or within one, so that it is copied");
}

ir::Value Slot::get() const {
  require_not_forked();
  const std::scoped_lock lock(mutex);
  ++uses;
  if (failure_) std::rethrow_exception(failure_);
  // Once in a real program, it would spoil whatever was updated from it.
  TPU_REQUIRE(dry_run_ == 0 || DryRun::current() != nullptr || !DryRun::is_stand_in(value_),
              "this tensor was made while a run was being planned, so it has no values");
  if (!listed_ && is_pending(value_)) enlist();
  return value_;
}

std::exception_ptr Slot::failure() const {
  const std::scoped_lock lock(mutex);
  return failure_;
}

void Slot::set(ir::Value value) {
  const std::scoped_lock lock(mutex);
  require_writable();
  value = exchange(std::move(value));
}

void Slot::spoil(std::exception_ptr failure) {
  require_writable();
  ir::Value old;
  const std::scoped_lock lock(mutex);
  old = exchange({});
  failure_ = std::move(failure);
}

void Slot::replace(const ir::Value& expected, ir::Value value) {
  const std::scoped_lock lock(mutex);
  if (value_.node() == expected.node() && is_writable()) value = exchange(std::move(value));
}

void Slot::enlist() const {
  if (listed_ || captured_) return;
  List& list = pending[device_];
  previous_ = std::exchange(list.last, const_cast<Slot*>(this));
  next_ = nullptr;
  (previous_ != nullptr ? previous_->next_ : list.first) = list.last;
  listed_ = true;
}

void Slot::delist() const {
  if (!std::exchange(listed_, false)) return;
  List& list = pending[device_];
  (previous_ != nullptr ? previous_->next_ : list.first) = next_;
  (next_ != nullptr ? next_->previous_ : list.last) = previous_;
}

ir::Value Slot::exchange(ir::Value value) {
  ++uses;
  delist();
  if (is_pending(value)) enlist();
  failure_ = nullptr;
  return std::exchange(value_, std::move(value));
}

PendingSlots::PendingSlots(int device) : lock_(mutex), device_(device) {}

Slot* PendingSlots::first() const { return pending[device_].first; }

uint64_t PendingSlots::activity() { return uses; }

std::vector<const ir::Node*> PendingSlots::nodes() const {
  std::vector<const ir::Node*> result;
  for (const Slot* slot = first(); slot != nullptr; slot = slot->next_) {
    result.push_back(slot->value_.node());
  }
  return result;
}

void PendingSlots::spoil(const ir::Node* node, const std::exception_ptr& failure) {
  for (Slot *slot = first(), *next = nullptr; slot != nullptr; slot = next) {
    next = slot->next_;
    if (slot->value_.node() != node) continue;
    slot->exchange({});
    slot->failure_ = failure;
  }
}

void PendingSlots::set_aside(const ir::Node* node) {
  for (const Slot* slot = first(); slot != nullptr; slot = slot->next_) {
    if (slot->value_.node() == node) slot->delist();
  }
}

}  // namespace tpu::runtime
