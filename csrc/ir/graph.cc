#include "ir/graph.h"

#include <unordered_map>
#include <unordered_set>

#include "ir/results.h"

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

InlineVector<const Graph*, 2> regions_of(const Node& node) {
  if (const auto* loop = std::get_if<attr::Loop>(&node.attributes))
    return {loop->condition.get(), loop->body.get()};
  if (const auto* branch = std::get_if<attr::Branch>(&node.attributes))
    return {branch->if_true.get(), branch->if_false.get()};
  return {};
}

std::vector<const Node*> all_nodes(const Graph& graph) {
  std::vector<const Node*> nodes;
  for (const Node* node : topological_order(graph)) {
    for (const Graph* region : regions_of(*node))
      std::ranges::copy(all_nodes(*region), std::back_inserter(nodes));
    nodes.push_back(node);
  }
  return nodes;
}

std::unordered_map<const Node*, int> count_uses(const Graph& graph) {
  std::unordered_map<const Node*, int> uses;
  for (const Value& result : graph.results) ++uses[result.node()];
  for (const Node* node : all_nodes(graph)) {
    for (const Graph* region : regions_of(*node)) {
      for (const Value& result : region->results) ++uses[result.node()];
    }
    // Once attention is expanded, each of its results reads the operands for itself.
    if (node->op == Op::Attention) continue;
    const bool expands = node->op == Op::Result && node->operands[0]->op == Op::Attention;
    for (const Value& operand : expands ? node->operands[0]->operands : node->operands)
      ++uses[operand.node()];
  }
  return uses;
}

Hash hash_of(const Graph& graph) {
  Hash hash;
  std::unordered_map<const Node*, size_t> numbers;
  const auto add = [&](const Node& node) {
    if (!numbers.try_emplace(&node, numbers.size()).second) return;
    hash.add(static_cast<uint64_t>(node.op) << 8 | static_cast<uint64_t>(node.dtype));
    add_attributes(hash.add_all(node.shape).add(node.operands.size()), node.attributes);
    for (const Value& operand : node.operands) hash.add(numbers.at(operand.node()));
  };
  for (const Value& parameter : graph.parameters) add(*parameter.node());
  for (const Node* node : topological_order(graph)) add(*node);
  for (const Value& result : graph.results) hash.add(numbers.at(result.node()));
  return hash.add(graph.parameters.size()).add(graph.results.size());
}

Value with_operands(const Node& node, Values operands) {
  if (operands.empty()) return Value(&node);
  if (operands[0]->op == Op::Tuple) return result(operands[0], node.as<attr::Result>().index);
  return make(node.op, node.dtype, node.shape, std::move(operands), node.attributes);
}

namespace {

Value rewrite_regions(const Node& node, Values operands, const Rule& rule) {
  const auto regions = regions_of(node);
  Region first = std::make_shared<Graph>(rewrite(*regions[0], rule));
  Region second = std::make_shared<Graph>(rewrite(*regions[1], rule));
  return make(node.op, node.dtype, node.shape, std::move(operands),
              node.op == Op::Loop ? Attributes(attr::Loop{std::move(first), std::move(second)})
                                  : attr::Branch{std::move(first), std::move(second)});
}

}  // namespace

Graph rewrite(const Graph& graph, const Rule& rule, Order order) {
  std::vector<const Node*> nodes = topological_order(graph);
  if (order == Order::Recorded) std::ranges::sort(nodes, {}, &Node::serial);
  std::unordered_map<const Node*, Value> rewritten(nodes.size());
  for (const Node* node : nodes) {
    const OriginScope origin(node->origin);
    Values operands;
    for (const Value& operand : node->operands) operands.push_back(rewritten.at(operand.node()));
    const bool is_picked = node->op == Op::Result && operands[0]->op == Op::Tuple;
    Value replacement = has_regions(node->op) ? rewrite_regions(*node, operands, rule)
                        : is_picked           ? Value()
                                              : rule(*node, operands);
    rewritten[node] = replacement ? std::move(replacement) : with_operands(*node, operands);
  }
  Graph result{.parameters = graph.parameters};
  for (const Value& value : graph.results) result.results.push_back(rewritten.at(value.node()));
  return result;
}

Graph with_replicas(const Graph& graph, const std::function<Numbers(int64_t)>& of_group) {
  return rewrite(
      graph,
      [&](const Node& node, const Values& operands) {
        if (node.op != Op::Collective) return Value();
        Collective collective = node.as<Collective>();
        collective.replicas = of_group(collective.group);
        return make(node.op, node.dtype, node.shape, operands, std::move(collective));
      },
      Order::Recorded);
}

}  // namespace tpu::ir
