#include "programs/loop_families.h"

namespace tpu::programs {

std::shared_ptr<LoopFamilies::Family> LoopFamilies::family_of(const shapes::Trace& trace) {
  const std::optional<Hash> key = shapes::family_of(trace);
  if (!key) return nullptr;
  std::shared_ptr<Family> evicted;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Family>& family = families_.find_or_add(*key, evicted);
  if (!family) (family = std::make_shared<Family>())->key = *key;
  return family;
}

LoopFamilies::MemberPtr LoopFamilies::find(const shapes::Trace& trace) {
  std::unique_lock lock(mutex_);
  const Structure* found = structures_.find(trace.structure());
  const bool is_new = found == nullptr;
  Structure known = is_new ? Structure() : *found;
  lock.unlock();
  if (known.member && shapes::match(known.member->pattern, trace.numbers())) return known.member;

  if (is_new) known.family = family_of(trace);
  std::optional<shapes::LoopFamily::Member> seen;
  if (known.family) {
    const std::scoped_lock own(known.family->mutex);
    if (is_new || known.family->loops.follows_sizes()) seen = known.family->loops.observe(trace);
  }
  known.member = nullptr;
  if (seen) {
    const shapes::Symbols symbols(trace, seen->pattern);
    Hash history = known.family->key;
    for (int64_t i = 0; i < seen->size_count; ++i)
      history.add_all(symbols.factors(shapes::symbol(i)));
    known.member = std::make_shared<Member>(
        Member{seen->pattern, Hash().add_all(seen->pattern), seen->size_count, history});
  }
  Structure evicted;
  lock.lock();
  return (structures_.find_or_add(trace.structure(), evicted) = std::move(known)).member;
}

void LoopFamilies::clear() {
  const std::scoped_lock lock(mutex_);
  families_ = decltype(families_)(kMostRemembered);
  structures_ = decltype(structures_)(kMostRemembered);
}

}  // namespace tpu::programs
