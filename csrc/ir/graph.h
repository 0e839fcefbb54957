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
// It does not enter regions.
std::vector<const Node*> topological_order(const Graph& graph,
                                           const std::function<bool(const Node*)>& known = {});

// The same, with the nodes of each region before the node that has it.
std::vector<const Node*> all_nodes(const Graph& graph);
InlineVector<const Graph*, 2> regions_of(const Node& node);

// How often each node is read, regions included.
std::unordered_map<const Node*, int> count_uses(const Graph& graph);

// Equal for graphs that are built alike, wherever their nodes came from.
Hash hash_of(const Graph& graph);

// `node` with other operands of the same types.
Value with_operands(const Node& node, Values operands);

// Gives a replacement for a node whose operands have been rewritten, or nothing to keep it. For a
// node with several results that is an ir::tuple. A rule sees the nodes inside regions, but not
// the nodes that have them.
using Rule = std::function<Value(const Node& node, const Values& operands)>;
// The order in which nodes are visited, and so in which their replacements are made.
enum class Order : uint8_t { DepthFirst, Recorded };
Graph rewrite(const Graph& graph, const Rule& rule, Order order = Order::DepthFirst);

// The graph, with the replicas that `of_group` gives for the group of each collective.
Graph with_replicas(const Graph& graph, const std::function<Numbers(int64_t)>& of_group);

}  // namespace tpu::ir
