#include "blocks/turns.h"

#include <unordered_map>

namespace tpu::blocks {
namespace {

// Nearly every body has a run of this many tokens that it has only once.
constexpr int32_t kTurnMarkLength = 4;
constexpr int32_t kLeastTurns = 4;
// Small turns are launched this many at a time.
constexpr int32_t kBundle = 8;

struct Loop {
  int32_t period, first, end;
  auto operator<=>(const Loop&) const = default;
};

// Each is as long as the tokens keep to its period. Of two that overlap, the inner one is kept.
std::vector<Loop> find_loops(const Sequence& sequence, const Stretches& stretches) {
  const int32_t size = sequence.size();
  std::vector<Loop> candidates, loops;
  std::unordered_map<uint64_t, int32_t> latest;
  for (int32_t at = 0; at + kTurnMarkLength <= size; ++at) {
    const auto [entry, is_new] = latest.try_emplace(stretches.hash(at, kTurnMarkLength), at);
    const int32_t first = std::exchange(entry->second, at), period = at - first;
    const int32_t rest = (kLeastTurns - 1) * period;
    if (!is_new && period <= kLargestBlock && at + rest <= size &&
        stretches.hash(first, rest) == stretches.hash(at, rest))
      candidates.push_back({period, first, at + rest});
  }
  std::ranges::sort(candidates);
  std::vector<bool> is_taken(size);
  for (auto [period, first, end] : candidates) {
    if (std::find(is_taken.begin() + first, is_taken.begin() + end, true) != is_taken.begin() + end)
      continue;
    const auto continues = [&](int32_t item, int32_t model) {
      return !is_taken[item] && sequence.token(item) == sequence.token(model);
    };
    while (first > 0 && continues(first - 1, first - 1 + period)) --first;
    while (end < size && continues(end, end - period)) ++end;
    std::fill(is_taken.begin() + first, is_taken.begin() + end, true);
    loops.push_back({period, first, end});
  }
  std::ranges::sort(loops, {}, &Loop::first);
  return loops;
}

}  // namespace

std::vector<Range> find_turns(const Sequence& sequence, const Costs& costs) {
  const Stretches stretches(sequence);
  std::vector<Range> ranges;
  int32_t done = 0;
  const auto add_up_to = [&](int32_t end) {
    std::ranges::copy(divide_if_large({std::exchange(done, end), end}, costs),
                      std::back_inserter(ranges));
  };
  for (const auto [period, first, end] : find_loops(sequence, stretches)) {
    // The first and last turns are wired to what surrounds the loop, so they go with that. A turn
    // begins at the same place in the body, wherever in it the program began.
    int32_t start = -1;
    for (int32_t at = first + period; at < first + 2 * period; ++at) {
      if (costs.may_cut_before(at) &&
          (start < 0 || stretches.hash(at, period) < stretches.hash(start, period)))
        start = at;
    }
    if (start < 0) continue;
    add_up_to(start);
    const bool is_small = costs.work(start, start + period) < kWorkOfALaunch / 2;
    // One turn is always left to go singly, so that a single length shows both kinds of block.
    for (int32_t turns = (end - start) / period - 1; turns > 0;) {
      const int32_t count = is_small && turns > kBundle ? kBundle : 1;
      add_up_to(done + count * period);
      turns -= count;
    }
  }
  add_up_to(sequence.size());
  return ranges;
}

}  // namespace tpu::blocks
