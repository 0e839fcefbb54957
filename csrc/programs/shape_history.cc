#include "programs/shape_history.h"

#include <ranges>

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

// Sizes that are drawn from a few all recur, so it takes many times to earn a program, or half of
// the latest. The bar rises as programs are earned, since data sorted by length repeats each size
// for a while and never returns to it.
ShapeHistory::Verdict ShapeHistory::judge_miss(const Hash& key, const ir::Numbers& numbers,
                                               bool slow_to_compile) {
  constexpr int kRemembered = 256, kOccurrencesToPrepare = 32;
  const std::scoped_lock lock(mutex_);
  ++misses_;
  highest_.resize(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) highest_[i] = std::max(highest_[i], numbers[i]);
  if (const auto waiting = countdowns_.find(key); waiting != countdowns_.end()) {
    if (--waiting->second > 0) return Verdict::Pad;
    countdowns_.erase(waiting);
    return Verdict::Exact;
  }
  recent_misses_.push_back(key);
  if (recent_misses_.size() > kRemembered) recent_misses_.pop_front();
  const int bar = 8 << std::min(exact_programs_earned_ / 4, 3);
  const auto latest = recent_misses_ | std::views::reverse | std::views::take(2 * bar);
  if (std::ranges::count(latest, key) < bar && std::ranges::count(recent_misses_, key) < 4 * bar)
    return Verdict::Pad;
  std::ranges::replace(recent_misses_, key, Hash());
  ++exact_programs_earned_;
  if (!slow_to_compile) return Verdict::Exact;
  if (countdowns_.size() == kMostVariants) countdowns_.clear();
  countdowns_[key] = kOccurrencesToPrepare;
  return Verdict::PadAndPrepare;
}

std::optional<shapes::Padding> ShapeHistory::foresee(const shapes::Trace& trace,
                                                     const Padded& padded,
                                                     const ir::Numbers& values) {
  constexpr int kLeastSteadyRuns = 4;
  const std::scoped_lock lock(mutex_);
  ir::Numbers changes = values;
  values_.resize(values.size());
  for (size_t i = 0; i < values.size(); ++i) changes[i] -= std::exchange(values_[i], values[i]);
  steady_runs_ = changes == changes_ ? steady_runs_ + 1 : 0;
  changes_ = changes;
  if (steady_runs_ < kLeastSteadyRuns) return std::nullopt;

  // The runs until the first size that is in the last quarter of its capacity has outgrown it.
  int64_t runs = INT64_MAX;
  for (size_t i = 0; i < values.size(); ++i) {
    const int64_t capacity = padded.padding.capacities[i];
    if (capacity > 0 && changes[i] > 0 && 4 * values[i] > 3 * capacity)
      runs = std::min(runs, (capacity - values[i]) / changes[i] + 1);
  }
  if (runs == INT64_MAX || !outgrown_.insert(padded.hash).second) return std::nullopt;
  const auto numbers_after = [&](int64_t count) {
    ir::Numbers later = values;
    for (size_t i = 0; i < later.size(); ++i) later[i] += count * changes[i];
    return shapes::substitute(padded.padding.pattern, later);
  };
  const ir::Numbers numbers = numbers_after(runs);
  const auto covers = [&](const auto& other) { return other->padding.cover(numbers).has_value(); };
  if (std::ranges::min(numbers) < 0 || std::ranges::any_of(paddings_, covers)) return std::nullopt;
  return shapes::choose_padding(trace, pattern_.value_or(padded.padding.pattern),
                                {numbers, numbers_after(runs - 1)});
}

void ShapeHistory::widen_pattern(const shapes::Pattern& other) {
  const std::scoped_lock lock(mutex_);
  pattern_ = pattern_ ? shapes::generalise(*pattern_, other) : other;
}

shapes::Pattern ShapeHistory::pattern() {
  const std::scoped_lock lock(mutex_);
  return pattern_.value_or(shapes::Pattern());
}

shapes::Occurrences ShapeHistory::occurrences(const ir::Numbers& numbers) {
  const std::scoped_lock lock(mutex_);
  return {numbers, previous_, highest_, std::max<int64_t>(misses_, 1)};
}

bool ShapeHistory::can_afford(const shapes::Padding::Work& work) {
  constexpr double kRunsInReserve = 8;
  const std::scoped_lock lock(mutex_);
  return work.padded <= 2 * work.allowed &&
         saved_work_ + work.allowed - work.padded >= kRunsInReserve * work.exact;
}

void ShapeHistory::account(const shapes::Padding::Work& work) {
  // So that a lasting change to smaller sizes soon gets its program.
  constexpr double kMostRunsSaved = 64;
  if (work.exact == 0) return;
  const std::scoped_lock lock(mutex_);
  saved_work_ = std::min(saved_work_ + work.allowed - work.padded, kMostRunsSaved * work.exact);
}

bool ShapeHistory::has_paddings() {
  const std::scoped_lock lock(mutex_);
  return !paddings_.empty();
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
    entry.list(each->padding.fitted);
    entry.list(std::array{std::ssize(each->padding.work)});
    for (const ir::Numbers& factors : each->padding.work) entry.list(factors);
  }
  return entry.finish();
}

void ShapeHistory::adopt(std::string_view serialized, const shapes::Trace& trace) {
  for (host::EntryReader reader(serialized); !reader.rest().empty();) {
    shapes::Padding padding{reader.list(), reader.list(), reader.list(), reader.list()};
    padding.work.resize(reader.list().at(0));
    for (ir::Numbers& factors : padding.work) factors = reader.list();
    // The other process's pattern says what varies here too only if this trace fits it.
    if (shapes::match(padding.pattern, trace.numbers())) widen_pattern(padding.pattern);
    add(std::move(padding));
  }
}

}  // namespace tpu::programs
