#include "runtime/slot.h"

#include "host/interrupt.h"
#include "runtime/runtime.h"

namespace tpu::runtime {
namespace {

using ir::Node;
using ir::Value;

Recorder (*identify_recorder)() = [] { return Recorder{1}; };

bool is_pending(const Value& value) { return value && !is_ready(value); }

void note_user(SlotList& claim, Recorder recorder) {
  if (!claim.users.contains(recorder)) claim.users.push_back(recorder);
}

}  // namespace

void identify_recorders_with(Recorder (*identify)()) { identify_recorder = identify; }
Recorder current_recorder() { return identify_recorder(); }

Slot::Slot(int device)
    : device_(Runtime::get().device(device)),
      is_captured_(!Executor::current().runs_what_is_recorded),
      dry_run_(Runtime::get().dry_run.number()) {}

Slot::~Slot() {
  Value old;
  const std::scoped_lock lock(device_.pending.mutex_);
  old = exchange({}, kNobody);
}

int Slot::device() const { return device_.index; }

bool Slot::is_writable() const {
  const int32_t current = Runtime::get().dry_run.number();
  return current == 0 || current == dry_run_;
}

void Slot::require_writable() const {
  TPU_REQUIRE(is_writable(),
              "a step that is being planned cannot write to a real tensor. Give it to plan as an "
              "argument, or within one, so that it is copied");
}

Value Slot::get(const Doubt* known, DoubtPtr* doubt) {
  Runtime::get().require_not_forked();
  PendingSlots& slots = device_.pending;
  std::unique_lock lock(slots.mutex_);
  while (list_ != nullptr && list_->is_launching) {
    const uint32_t endings = slots.endings_;
    lock.unlock();
    slots.endings_.wait(endings);
    lock.lock();
  }
  ++slots.activity_;
  if (failure_) std::rethrow_exception(failure_);
  // Once in a real program, it would spoil whatever was updated from it.
  TPU_REQUIRE(dry_run_ == 0 || Runtime::get().dry_run.number() != 0 || !is_stand_in(value_),
              "this tensor was made while a run was being planned, so it has no values");
  if (is_pending(value_) && !is_captured_) {
    recorder_ = current_recorder();
    if (list_ == nullptr) move_to(&slots.pending_);
    if (list_ != &slots.pending_) note_user(*list_, recorder_);
  }
  if (doubt != nullptr && doubt_.get() != known) *doubt = doubt_;
  return value_;
}

DoubtPtr Slot::doubt() const {
  const std::scoped_lock lock(device_.pending.mutex_);
  return doubt_;
}

Slot::Glance Slot::peek() const {
  const std::scoped_lock lock(device_.pending.mutex_);
  return {value_ && is_ready(value_) ? value_ : Value(), list_ != nullptr};
}

std::exception_ptr Slot::failure() const {
  const std::scoped_lock lock(device_.pending.mutex_);
  return failure_;
}

void Slot::set(Value value, DoubtPtr doubt) {
  const Recorder recorder = current_recorder();
  const std::scoped_lock lock(device_.pending.mutex_);
  require_writable();
  value = exchange(std::move(value), recorder);
  std::swap(doubt_, doubt);
}

void Slot::set_doubt(DoubtPtr doubt) {
  const std::scoped_lock lock(device_.pending.mutex_);
  std::swap(doubt_, doubt);
}

void Slot::spoil(std::exception_ptr failure) {
  require_writable();
  Value old;
  const std::scoped_lock lock(device_.pending.mutex_);
  old = exchange({}, kNobody);
  failure_ = std::move(failure);
}

void Slot::release_from_capture() {
  const std::optional<ir::Type> held = type();
  Value value = held ? ir::zeros(held->shape, held->dtype) : Value();
  const std::scoped_lock lock(device_.pending.mutex_);
  is_captured_ = false;
  std::swap(value_, value);
}

std::optional<ir::Type> Slot::type() const {
  const std::scoped_lock lock(device_.pending.mutex_);
  return value_ ? std::optional(ir::Type{value_.dtype(), value_.shape()}) : std::nullopt;
}

void Slot::replace(const Value& expected, Value value) {
  const Recorder recorder = current_recorder();
  const std::scoped_lock lock(device_.pending.mutex_);
  if (value_.node() == expected.node() && is_writable())
    value = exchange(std::move(value), recorder);
}

void Slot::move_to(SlotList* list) {
  if (list_ != nullptr) {
    (previous_ != nullptr ? previous_->next_ : list_->first) = next_;
    (next_ != nullptr ? next_->previous_ : list_->last) = previous_;
  }
  list_ = list;
  if (list == nullptr) return;
  previous_ = std::exchange(list->last, this);
  next_ = nullptr;
  (previous_ != nullptr ? previous_->next_ : list->first) = this;
}

Value Slot::exchange(Value value, Recorder recorder) {
  ++device_.pending.activity_;
  move_to(is_pending(value) && !is_captured_ ? &device_.pending.pending_ : nullptr);
  recorder_ = recorder;
  failure_ = nullptr;
  has_been_written_.store(true, std::memory_order_relaxed);
  return std::exchange(value_, std::move(value));
}

void PendingSlots::keep(int device, Value value) {
  std::list<Slot> added;
  added.emplace_back(device).set(std::move(value));
  const std::scoped_lock lock(mutex_);
  kept_.splice(kept_.end(), added);
}

void PendingSlots::drop_kept() {
  std::list<Slot> dropped;
  const std::scoped_lock lock(mutex_);
  for (auto slot = kept_.begin(); slot != kept_.end();)
    slot->list_ == nullptr ? dropped.splice(dropped.end(), kept_, slot++) : void(++slot);
}

void PendingSlots::await_claims(Recorder recorder) {
  const auto is_needed = [&](const SlotList* claim) {
    return recorder == kEverybody ? !claim->users.empty() : claim->users.contains(recorder);
  };
  const auto is_free = [&] {
    const std::scoped_lock lock(mutex_);
    return std::ranges::none_of(claims_, is_needed);
  };
  if (is_free()) return;
  // Threads seldom share what is pending, so polling is enough.
  host::await([&](std::chrono::milliseconds time) {
    constexpr std::chrono::microseconds kInterval(100);
    for (auto turns = time / kInterval; turns > 0 && !is_free(); --turns)
      std::this_thread::sleep_for(kInterval);
    return is_free();
  });
}

std::vector<Value> PendingSlots::values() {
  std::vector<Value> values;
  const std::scoped_lock lock(mutex_);
  for (const Slot* slot = pending_.first; slot != nullptr; slot = slot->next_)
    values.push_back(slot->value_);
  return values;
}

bool PendingSlots::hand_over(Recorder recorder,
                             const std::function<bool(Recorder, const Node*)>& wanted) {
  bool changed = false;
  const std::scoped_lock lock(mutex_);
  for (Slot* slot = pending_.first; slot != nullptr; slot = slot->next_) {
    if (wanted(slot->recorder_, slot->value_.node()))
      changed |= std::exchange(slot->recorder_, recorder) != recorder;
  }
  return changed;
}

Claim::Claim(Device& device, Recorder recorder, bool of_dry_run,
             const std::function<bool(const Node*)>& wanted)
    : slots_(device.pending) {
  const std::scoped_lock lock(slots_.mutex_);
  const int32_t dry_run = Runtime::get().dry_run.number();
  for (Slot *slot = slots_.pending_.first, *next = nullptr; slot != nullptr; slot = next) {
    next = slot->next_;
    const bool is_own =
        recorder == kEverybody || slot->recorder_ == recorder || slot->recorder_ == kNobody;
    if (!is_own || of_dry_run != (dry_run != 0 && slot->dry_run_ == dry_run)) continue;
    if (wanted && !wanted(slot->value_.node())) continue;
    slot->move_to(&list_);
    note_user(list_, slot->recorder_);
    values_.push_back(slot->value_);
  }
  activity_ = slots_.activity_;
  slots_.claims_.push_back(&list_);
}

Claim::~Claim() {
  {
    const std::scoped_lock lock(slots_.mutex_);
    std::erase(slots_.claims_, &list_);
    // What is left goes back to where it was: before all that was recorded meanwhile.
    SlotList& pending = slots_.pending_;
    Slot* const later = list_.first != nullptr ? pending.first : nullptr;
    Slot* const latest = pending.last;
    while (Slot* slot = list_.first) slot->move_to(is_pending(slot->value_) ? &pending : nullptr);
    for (Slot* slot = later; slot != nullptr; slot = slot == latest ? nullptr : pending.first)
      slot->move_to(&pending);
    ++slots_.endings_;
  }
  slots_.endings_.notify_all();
}

void Claim::begin_launch(const std::function<void(const std::vector<const Node*>&)>& recheck) {
  const std::scoped_lock lock(slots_.mutex_);
  list_.is_launching = true;
  if (slots_.activity_ == activity_) return;
  std::vector<const Node*> held;
  for (const Slot* slot = list_.first; slot != nullptr; slot = slot->next_)
    held.push_back(slot->value_.node());
  recheck(held);
}

void Claim::begin_launch(const std::vector<Slot*>& slots,
                         const std::function<void(size_t, const Node*)>& inspect) {
  const std::scoped_lock lock(slots_.mutex_);
  list_.is_launching = true;
  for (size_t i = 0; i < slots.size(); ++i) {
    // Only if another thread has written to it meanwhile is it in a list.
    const bool is_free = slots[i]->list_ == nullptr;
    if (is_free) slots[i]->move_to(&list_);
    inspect(i, is_free ? slots[i]->value_.node() : nullptr);
  }
}

void Claim::resolve(const std::function<Value(const Node*)>& result) {
  std::vector<Value> old;
  const std::scoped_lock lock(slots_.mutex_);
  for (Slot *slot = list_.first, *next = nullptr; slot != nullptr; slot = next) {
    next = slot->next_;
    if (Value ready = result(slot->value_.node()))
      old.push_back(slot->exchange(std::move(ready), kNobody));
  }
}

void Claim::resolve(const std::vector<Slot*>& slots, std::vector<Value> results) {
  const std::scoped_lock lock(slots_.mutex_);
  for (size_t i = 0; i < slots.size(); ++i) {
    if (results[i]) results[i] = slots[i]->exchange(std::move(results[i]), kNobody);
  }
}

void Claim::spoil(const std::exception_ptr& failure) {
  std::vector<Value> old;
  const std::scoped_lock lock(slots_.mutex_);
  while (Slot* slot = list_.first) {
    old.push_back(slot->exchange({}, kNobody));
    slot->failure_ = failure;
  }
}

void Claim::set_aside() {
  const std::scoped_lock lock(slots_.mutex_);
  while (Slot* slot = list_.first) slot->move_to(nullptr);
}

}  // namespace tpu::runtime
