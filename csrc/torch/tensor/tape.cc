#include "torch/tensor/tape.h"

#include "runtime/function.h"
#include "runtime/runtime.h"
#include "torch/tensor/allocator.h"

namespace tpu::device {
namespace {

using runtime::Function;
using runtime::Slot;

std::string (*find_place)() = nullptr;

}  // namespace

Tape::Tape(Purpose purpose) : purpose(purpose), capture_(std::make_unique<runtime::Capture>()) {
  capture_->fuses_collectives = purpose == Purpose::Graph;
  capture_->place = find_place;
}

void Tape::find_places_with(std::string (*find)()) { find_place = find; }

Tape& Tape::begin(Purpose purpose) {
  const runtime::Executor& executor = runtime::Executor::current();
  TPU_REQUIRE(executor.runs_what_is_recorded && !executor.is_dry,
              "a graph cannot be captured inside another capture, or while a run is being planned");
  return *(current_ = new Tape(purpose));
}

void Tape::note_new(const c10::Storage& storage) {
  if (is_made_.insert(storage.unsafeGetStorageImpl()).second)
    made_.push_back(storage.getWeakStorageImpl());
}

bool Tape::has_shadow(const c10::Storage& storage) const {
  return shadow_of_.count(storage.unsafeGetStorageImpl()) > 0;
}

Slot& Tape::slot_for(const c10::Storage& storage, Slot& own) {
  if (own.is_captured()) {
    note_new(storage);
    return own;
  }
  if (const auto found = shadow_of_.find(storage.unsafeGetStorageImpl()); found != shadow_of_.end())
    return *shadows_[found->second].slot;
  if (const std::exception_ptr failure = own.failure()) std::rethrow_exception(failure);
  shadow_of_[storage.unsafeGetStorageImpl()] = shadows_.size();
  Shadow& shadow = shadows_.emplace_back(Shadow{storage, std::make_unique<Slot>(own.device())});
  if (const auto type = own.type())
    shadow.slot->set(shadow.placeholder = Function::placeholder(type->dtype, type->shape));
  return *shadow.slot;
}

ir::Value Tape::stand_for_empty(const c10::Storage& storage, ir::DType dtype,
                                const ir::Dims& shape) {
  const auto found = shadow_of_.find(storage.unsafeGetStorageImpl());
  if (found == shadow_of_.end()) return {};
  Shadow& shadow = shadows_[found->second];
  shadow.slot->set(shadow.placeholder = Function::placeholder(dtype, shape));
  return shadow.placeholder;
}

Tape::Draws& Tape::draws_of(const at::Generator& generator) {
  const auto found = std::ranges::find(draws_, generator, &Draws::generator);
  if (found != draws_.end()) return *found;
  return draws_.emplace_back(Draws{generator, generator.current_seed(), generator.get_offset(), 0,
                                   std::make_shared<std::array<uint64_t, 2>>()});
}

Tape::Contents Tape::end() {
  const std::unique_ptr<Tape> tape(std::exchange(current_, nullptr));
  TPU_REQUIRE(tape != nullptr, "this thread is not capturing a graph");
  Contents contents{.draws = std::move(tape->draws_), .capture = std::move(tape->capture_)};
  const auto held = [](Slot& slot) { return slot.failure() ? ir::Value() : slot.get(); };
  for (const auto& [storage, slot, placeholder] : tape->shadows_) {
    const ir::Value value = held(*slot);
    contents.entries.push_back(
        {storage, placeholder, value.node() != placeholder.node() ? value : ir::Value(), false});
  }
  for (const auto& weak : tape->made_) {
    const c10::Storage storage(weak.lock());
    if (!storage || !slot_of(storage).is_captured()) continue;
    contents.entries.push_back({storage, {}, held(slot_of(storage)), true});
    slot_of(storage).release_from_capture();
  }
  for (Draws& draws : contents.draws) {
    const std::scoped_lock lock(draws.generator.mutex());
    draws.advance = draws.generator.get_offset() - draws.first_offset;
    draws.generator.set_current_seed(draws.seed);
    draws.generator.set_offset(draws.first_offset);
  }
  return contents;
}

}  // namespace tpu::device
