#pragma once

#include "blocks/repeats.h"

namespace tpu::blocks {

// Divides the sequence at its loops, in such a way that other counts of turns give the same kinds
// of range. So it weighs no costs, as find_repeats does, since those would depend on the counts.
std::vector<Range> find_turns(const Sequence& sequence, const Costs& costs);

}  // namespace tpu::blocks
