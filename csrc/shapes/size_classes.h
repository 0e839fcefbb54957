#pragma once

#include "shapes/trace.h"

namespace tpu::shapes {

// For each of a trace's numbers, the index of one that stands for all the sizes that ops tie it to.
// A pattern is sound if it gives the members of each such class one term. An offset stands alone.
std::vector<int32_t> find_size_classes(const Trace& trace);

}  // namespace tpu::shapes
