#include "programs/shape_history.h"

#include "host/disk_cache.h"

namespace tpu::programs {
namespace {

constexpr size_t kMostVariants = 32;

}  // namespace

std::vector<bool> ShapeHistory::observe(const shapes::Trace& trace,
                                        const std::vector<bool>& donatable) {
  const std::scoped_lock lock(mutex_);
  previous_.swap(latest_);
  latest_ = trace.numbers();

  constexpr int64_t kNegligibleBytes = 256 << 10;
  for (const std::vector<bool>& earlier : donations_) {
    int64_t bytes = 0;
    for (size_t i = 0; i < earlier.size(); ++i) {
      const ir::Node& input = trace[trace.inputs()[i]];
      if (earlier[i] != donatable[i]) bytes += ir::product(input.shape) * width(input.dtype);
    }
    if (bytes <= kNegligibleBytes) return earlier;
  }
  if (donations_.size() == kMostVariants) donations_.pop_back();
  return donations_.emplace_back(donatable);
}

// The bar rises as programs are earned, since data sorted by length repeats each size for a
// while and never returns to it.
bool ShapeHistory::earns_exact_program(const Hash& key) {
  constexpr int kRemembered = 64;
  const std::scoped_lock lock(mutex_);
  recent_misses_.push_back(key);
  if (recent_misses_.size() > kRemembered) recent_misses_.pop_front();
  const int bar = 8 << std::min(exact_programs_earned_ / 4, 3);
  if (std::ranges::count(recent_misses_, key) < bar) return false;
  std::erase(recent_misses_, key);
  ++exact_programs_earned_;
  return true;
}

void ShapeHistory::widen_pattern(const shapes::Pattern& other) {
  const std::scoped_lock lock(mutex_);
  pattern_ = pattern_ ? shapes::generalise(*pattern_, other) : other;
}

std::optional<shapes::Padding> ShapeHistory::choose_padding(const shapes::Trace& trace) {
  const std::scoped_lock lock(mutex_);
  return shapes::choose_padding(trace, pattern_.value_or(trace.numbers()), previous_);
}

ShapeHistory::Paddings ShapeHistory::paddings() {
  const std::scoped_lock lock(mutex_);
  return paddings_;
}

void ShapeHistory::add(shapes::Padding padding) {
  const Hash hash = padding.hash();
  const auto added = std::make_shared<const Padded>(Padded{std::move(padding), hash});
  const auto volume = [](const auto& each) {
    return each->padding.volume(each->padding.capacities);
  };
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(paddings_, hash, &Padded::hash) > 0) return;
  if (paddings_.size() == kMostVariants) paddings_.erase(paddings_.begin());
  paddings_.insert(std::ranges::upper_bound(paddings_, volume(added), {}, volume), added);
}

std::string ShapeHistory::serialize() {
  host::EntryWriter entry;
  for (const auto& each : paddings()) {
    entry.list(each->padding.pattern);
    entry.list(each->padding.capacities);
    entry.list(each->padding.largest);
  }
  return entry.finish();
}

void ShapeHistory::adopt(std::string_view serialized, const shapes::Trace& trace) {
  for (host::EntryReader reader(serialized); !reader.rest().empty();) {
    shapes::Padding padding{reader.list(), reader.list(), reader.list()};
    // The other process's pattern says what varies here too only if this trace fits it.
    if (shapes::match(padding.pattern, trace.numbers())) widen_pattern(padding.pattern);
    add(std::move(padding));
  }
}

}  // namespace tpu::programs
