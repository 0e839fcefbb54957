#pragma once

#include "ir/graph.h"

namespace tpu::ir {

// An estimate of the scratch memory that a compiler gives a program: the most that is alive at
// once, besides parameters and results, if cheap nodes with one user are fused into it.
int64_t estimate_temporary_bytes(const Graph& graph);

}  // namespace tpu::ir
