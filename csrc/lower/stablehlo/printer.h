#pragma once

#include <string>

#include "ir/graph.h"

namespace tpu::lower {

// Prints a module in MLIR's generic syntax, which changes least between StableHLO's versions.
// `form` chooses the text of the foreign functions that the graph calls.
std::string print_stablehlo(const ir::Graph& graph, const std::vector<int64_t>& donations,
                            std::string ir::Foreign::* form);

}  // namespace tpu::lower
