#pragma once

#include "ir/graph.h"

namespace tpu::ir {

// For each parameter, the result that should reuse its buffer, or -1. Only a result computed
// from the parameter qualifies, since XLA would copy to satisfy an unrelated pairing.
std::vector<int64_t> pair_donations(const Graph& graph, const std::vector<bool>& donatable);

}  // namespace tpu::ir
