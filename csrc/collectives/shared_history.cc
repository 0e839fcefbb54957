#include "collectives/shared_history.h"

#include <bit>

namespace tpu::collectives {
namespace {

using ir::Numbers;

constexpr size_t kMostVariants = 62;
constexpr int64_t kRunsToEarnExact = 8;
constexpr int64_t kDiverged = -1;

bool has_room(const shapes::Padding& padding, const Numbers& values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] > shapes::kLargestNumber) return false;
    if (padding.capacities[i] > 0 && (values[i] <= 0 || values[i] > padding.capacities[i]))
      return false;
  }
  return true;
}

bool has_varying_size(const shapes::Trace& trace, const shapes::Pattern& pattern) {
  const shapes::Symbols symbols(trace, pattern);
  for (int32_t at = 0; at < trace.size(); ++at) {
    if (std::ranges::any_of(symbols.shape(at), shapes::is_symbol)) return true;
  }
  return false;
}

}  // namespace

void SharedHistory::Vote::merge(const Vote& other) {
  if (state != other.state) state = kDiverged;
  fitting &= other.fitting;
  suiting |= other.suiting;
  steady_runs = std::min(steady_runs, other.steady_runs);
}

SharedHistory::Vote SharedHistory::vote(const Numbers& numbers, const Hash& own) {
  steady_runs_ = numbers == latest_ ? steady_runs_ + 1 : 0;
  latest_ = numbers;
  Vote vote{.state = static_cast<int64_t>(state_.word() >> 1), .steady_runs = steady_runs_};
  for (size_t i = 0; i < variants_.size(); ++i) {
    const Variant& variant = *variants_[i];
    const auto values =
        variant.own == own ? shapes::match(variant.padding.pattern, numbers) : std::nullopt;
    if (!values || !has_room(variant.padding, *values)) continue;
    vote.fitting |= int64_t{1} << i;
    if (variant.is_exact || variant.padding.holds(*values)) vote.suiting |= int64_t{1} << i;
  }
  return vote;
}

std::shared_ptr<const SharedHistory::Variant> SharedHistory::choose(const Vote& vote) {
  // Some rank has forgotten its copy, so all begin again.
  if (vote.state == kDiverged) *this = SharedHistory();
  const auto wanted = static_cast<uint64_t>(vote.fitting & vote.suiting);
  if (wanted == 0 || variants_.empty()) return nullptr;
  const auto& cheapest = variants_[std::countr_zero(wanted)];
  return cheapest->is_exact || vote.steady_runs != kRunsToEarnExact ? cheapest : nullptr;
}

// As in one process, sizes are exact at first, and again once they have settled.
std::vector<std::pair<shapes::Padding, bool>> SharedHistory::propose(
    const shapes::Trace& trace, const std::vector<Numbers>& numbers, const Vote& vote,
    bool may_pad) {
  shapes::Pattern now = numbers[0];
  Numbers highest = numbers[0];
  for (const Numbers& other : numbers) {
    now = shapes::generalise(now, other);
    for (size_t i = 0; i < other.size(); ++i) highest[i] = std::max(highest[i], other[i]);
  }
  pattern_ = pattern_.empty() ? now : shapes::generalise(pattern_, now);
  state_.add_all(pattern_);

  std::vector<std::pair<shapes::Padding, bool>> proposals;
  if (auto padding = may_pad ? shapes::choose_padding(trace, pattern_, {highest}) : std::nullopt)
    proposals.emplace_back(std::move(*padding), !has_varying_size(trace, pattern_));
  if (!has_varying_size(trace, now)) {
    const Numbers offsets = shapes::match(now, highest).value_or(Numbers());
    if (!has_room({now, Numbers(offsets.size())}, offsets)) return proposals;
    proposals.emplace(vote.steady_runs < kRunsToEarnExact ? proposals.end() : proposals.begin(),
                      shapes::Padding{now, Numbers(offsets.size())}, true);
  }
  return proposals;
}

void SharedHistory::add(std::shared_ptr<const Variant> variant) {
  const auto cost = [](const auto& each) {
    return each->is_exact ? 0 : each->padding.volume(each->padding.capacities);
  };
  state_.add(variant->hash);
  if (variants_.size() == kMostVariants) variants_.erase(variants_.begin());
  const auto place = std::ranges::upper_bound(variants_, cost(variant), {}, cost);
  variants_.insert(place, std::move(variant));
}

}  // namespace tpu::collectives
