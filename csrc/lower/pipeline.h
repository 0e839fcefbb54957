// Lowering is a list of named passes, each from a graph to a graph that computes the same.
#pragma once

#include "ir/graph.h"

namespace tpu::lower {

struct Pass {
  std::string_view name;
  std::function<ir::Graph(const ir::Graph&)> run;
};
using Passes = std::vector<Pass>;

// A pass that applies `rule` to every node, or to those of one op.
Pass rewriting(std::string_view name, ir::Rule rule);
Pass rewriting(std::string_view name, ir::Op op, ir::Rule rule);

// Is shown the graph before the first pass, and after each.
using Observer = std::function<void(std::string_view title, const ir::Graph& graph)>;
ir::Graph run(const Passes& passes, ir::Graph graph, const Observer& observer);

// A platform's own passes, between the ones that every platform has. Afterwards each node has a
// StableHLO form.
Passes between_common_passes(const Passes& own);

}  // namespace tpu::lower
