#include "ir/graph.h"

#include <unordered_map>
#include <unordered_set>

#include "support/hash.h"

namespace tpu::ir {

std::vector<const Node*> topological_order(const Graph& graph,
                                           const std::function<bool(const Node*)>& known) {
  std::vector<const Node*> order;
  std::unordered_set<const Node*> seen;
  std::vector<std::pair<const Node*, int64_t>> path;
  const auto is_new = [&](const Node* node) {
    return seen.insert(node).second && !(known && known(node));
  };
  for (const Value& result : graph.results) {
    if (is_new(result.node())) path.emplace_back(result.node(), 0);
    while (!path.empty()) {
      auto& [node, next] = path.back();
      if (next == node->operands.size()) {
        order.push_back(node);
        path.pop_back();
      } else if (const Node* operand = node->operands[next++].node(); is_new(operand)) {
        path.emplace_back(operand, 0);
      }
    }
  }
  return order;
}

std::unordered_map<const Node*, int> count_uses(const Graph& graph) {
  std::unordered_map<const Node*, int> uses;
  for (const Value& result : graph.results) ++uses[result.node()];
  for (const Node* node : topological_order(graph)) {
    for (const Value& operand : node->operands) ++uses[operand.node()];
  }
  return uses;
}

Nesting nesting_of(const Graph& graph) {
  Nesting nesting;
  for (const Node* node : topological_order(graph)) {
    uint64_t bits = 0;
    for (const Value& operand : node->operands) bits |= nesting[operand.node()];
    if (node->op == Op::Carried) bits = uint64_t{1} << node->as<attr::Loop>().depth;
    if (node->op == Op::Loop) bits &= ~(uint64_t{1} << node->as<attr::Loop>().depth);
    nesting[node] = bits;
  }
  return nesting;
}

Value with_operands(const Node& node, Values operands) {
  if (operands.empty()) return Value(&node);
  return make(node.op, node.dtype, node.shape, std::move(operands), node.attributes);
}

Graph rewrite(const Graph& graph, const Rule& rule) {
  std::unordered_map<const Node*, Value> rewritten;
  for (const Node* node : topological_order(graph)) {
    const OriginScope origin(node->origin);
    Values operands;
    for (const Value& operand : node->operands) operands.push_back(rewritten.at(operand.node()));
    Value replacement = rule(*node, operands);
    rewritten[node] = replacement ? std::move(replacement) : with_operands(*node, operands);
  }
  Graph result{.parameters = graph.parameters};
  for (const Value& value : graph.results) result.results.push_back(rewritten.at(value.node()));
  return result;
}

Graph merge_duplicates(const Graph& graph) {
  std::unordered_map<Hash, Value> built;
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    if (node.op == Op::Parameter || node.op == Op::Carried) return Value();
    Hash key = Hash().add(static_cast<uint64_t>(node.op)).add(static_cast<uint64_t>(node.dtype));
    add_attributes(key.add_all(node.shape), node.attributes);
    for (const Value& operand : operands) key.add(reinterpret_cast<uintptr_t>(operand.node()));
    Value& first = built[key];
    return first ? first : first = with_operands(node, operands);
  });
}

Graph with_replicas(const Graph& graph, const std::function<Numbers(int64_t)>& of_group) {
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    if (node.op != Op::Collective) return Value();
    Collective collective = node.as<Collective>();
    collective.replicas = of_group(collective.group);
    return make(node.op, node.dtype, node.shape, operands, std::move(collective));
  });
}

}  // namespace tpu::ir
