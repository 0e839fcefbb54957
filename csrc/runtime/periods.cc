#include "runtime/periods.h"

#include <algorithm>
#include <unordered_set>
#include <utility>
#include <vector>

#include "support/hash.h"

namespace tpu::runtime {
namespace {

// For each count of the last ops, less one, their shortest period. This comes from Knuth, Morris
// and Pratt's table of borders.
std::vector<size_t> periods_of_endings(std::span<const RecordedOp> ops) {
  const auto id = [&](size_t back) { return ops[ops.size() - 1 - back].id; };
  std::vector<size_t> periods(ops.size(), 1);
  for (size_t i = 1, border = 0; i < ops.size(); ++i) {
    while (border > 0 && id(i) != id(border)) border -= periods[border - 1];
    if (id(i) == id(border)) ++border;
    periods[i] = i + 1 - border;
  }
  return periods;
}

// A turn begins after its largest upload, or else where the repeating began.
Period period_of(std::span<const RecordedOp> ops, size_t length, size_t repeating) {
  const std::span turn = ops.last(length);
  const auto fed = std::ranges::max_element(turn, {}, &RecordedOp::uploaded);
  return {length, fed->uploaded > 0 ? ops.size() - (turn.end() - fed) : ops.size() - repeating};
}

bool takes_changing_batches(std::span<const RecordedOp> loop, size_t length) {
  // A model may itself apply a few layers at several scales, but it uploads nothing for each.
  constexpr size_t kLeastSizes = 3, kLeastSizesOfShortTurns = 8, kLongTurn = 128;
  const std::span turn = loop.last(length), before = loop.last(2 * length);
  const bool is_fed = std::ranges::any_of(turn, &RecordedOp::uploaded);
  if (!is_fed && std::ranges::any_of(turn, &RecordedOp::records_gradients)) return false;
  int64_t shared = 0, own = 0;
  for (size_t i = 0; i < length; ++i) {
    if (turn[i].buffers != 0) ++(turn[i].buffers == before[i].buffers ? shared : own);
  }
  // A few ops read the batch itself.
  if (shared == 0 || shared + 2 < own) return false;
  std::unordered_set<Hash> sizes;
  for (size_t first = loop.size() % length; first < loop.size(); first += length) {
    Hash hash;
    for (const RecordedOp& op : loop.subspan(first, length)) hash.add(op.sizes);
    sizes.insert(hash);
  }
  return sizes.size() >= (is_fed || length >= kLongTurn ? kLeastSizes : kLeastSizesOfShortTurns);
}

}  // namespace

std::optional<Period> find_period(std::span<const RecordedOp> ops) {
  const std::vector<size_t> periods = periods_of_endings(ops);
  size_t count = ops.size() / 2;
  if (count == 0 || 2 * periods[count - 1] > count) return std::nullopt;
  const size_t length = periods[count - 1];
  while (count < ops.size() && periods[count] == length) ++count;
  return period_of(ops, length, count);
}

std::optional<Period> find_changing_batches(std::span<const RecordedOp> ops) {
  const std::vector<size_t> periods = periods_of_endings(ops);
  for (size_t count = ops.size(), tried = 0; count > 0; --count) {
    const size_t length = periods[count - 1];
    if (count < 3 * length || std::exchange(tried, length) == length) continue;
    if (takes_changing_batches(ops.last(count), length)) return period_of(ops, length, count);
  }
  return std::nullopt;
}

}  // namespace tpu::runtime
