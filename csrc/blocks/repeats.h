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
std::vector<Range> find_repeats(const Sequence& sequence, const Costs& costs);

}  // namespace tpu::blocks
