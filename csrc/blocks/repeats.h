#pragma once

#include "blocks/costs.h"

namespace tpu::blocks {

// The items from `first` up to `end`.
struct Range {
  int32_t first, end;
};

// The time to compile grows faster than the size of a block beyond this.
inline constexpr double kLargestBlock = 1024;
// What compiling one more block costs, however small it is.
inline constexpr double kBlockCost = 8;

// Divides the sequence so that little is left to compile once equal ranges are compiled only once,
// and so that each range has enough work to be worth a launch.
// With `few_launches`, a launch weighs far more.
std::vector<Range> find_repeats(const Sequence& sequence, const Costs& costs, bool few_launches);

// Divides a range into pieces of at most the largest block, where little has to be stored.
std::vector<Range> divide_if_large(Range range, const Costs& costs);

// Hashes any stretch of a sequence's tokens in constant time. A rare collision only makes for a
// poor choice, since blocks are compared in full later.
class Stretches {
 public:
  explicit Stretches(const Sequence& sequence);
  uint64_t hash(int32_t first, int32_t length) const {
    return prefixes_[first + length] - prefixes_[first] * powers_[length];
  }

 private:
  std::vector<uint64_t> prefixes_{0}, powers_{1};
};

}  // namespace tpu::blocks
