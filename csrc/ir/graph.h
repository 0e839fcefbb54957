#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "ir/node.h"

namespace tpu::ir {

// A closed program: all of its leaves are parameters or constants.
struct Graph {
  std::vector<Value> parameters;
  std::vector<Value> results;
};

// The nodes that the results need, operands first, leaving out what lies behind `known` ones.
std::vector<const Node*> topological_order(const Graph& graph,
                                           const std::function<bool(const Node*)>& known = {});

// How often each node is an operand or a result.
std::unordered_map<const Node*, int> count_uses(const Graph& graph);

// For each node, one bit for the depth of each loop whose state it depends on.
using Nesting = std::unordered_map<const Node*, uint64_t>;
Nesting nesting_of(const Graph& graph);

// `node` with other operands of the same types.
Value with_operands(const Node& node, Values operands);

// Gives a replacement for a node whose operands have been rewritten, or nothing to keep it.
using Rule = std::function<Value(const Node& node, const Values& operands)>;
Graph rewrite(const Graph& graph, const Rule& rule);

// Makes one node of those that compute the same from the same operands.
Graph merge_duplicates(const Graph& graph);

// The graph, with the replicas that `of_group` gives for the group of each collective.
Graph with_replicas(const Graph& graph, const std::function<Numbers(int64_t)>& of_group);

}  // namespace tpu::ir
