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
    if (node->op == Op::Carried) bits = uint64_t{1} << node->attributes[0];
    if (node->op == Op::Loop) bits &= ~(uint64_t{1} << node->attributes[0]);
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
    key.add_all(node.shape).add_all(node.attributes);
    for (const Value& operand : operands) key.add(reinterpret_cast<uintptr_t>(operand.node()));
    Value& first = built[key];
    return first ? first : first = with_operands(node, operands);
  });
}

std::vector<int64_t> pair_donations(const Graph& graph, const std::vector<bool>& donatable) {
  // The donatable parameters that each node could overwrite as it reads them, nearest first.
  constexpr int64_t kMostCandidates = 5;
  std::unordered_map<const Node*, Dims> candidates;
  for (size_t i = 0; i < donatable.size(); ++i) {
    if (donatable[i]) candidates[graph.parameters[i].node()] = {static_cast<int64_t>(i)};
  }
  for (const Node* node : topological_order(graph)) {
    const bool updates = node->op == Op::Update || node->op == Op::DynamicUpdate ||
                         node->op == Op::Scatter || node->op == Op::Reshape;
    const bool returned = node->op == Op::Result && node->operands[0]->op == Op::Call;
    if (!updates && !returned && !is_elementwise(node->op)) continue;
    Dims inherited;
    for (const Value& operand : returned ? node->operands[0]->operands : node->operands) {
      const auto found = candidates.find(operand.node());
      if (found == candidates.end() || operand.numel() != product(node->shape)) continue;
      for (const int64_t parameter : found->second) {
        if (inherited.size() < kMostCandidates && !inherited.contains(parameter)) {
          inherited.push_back(parameter);
        }
      }
    }
    if (!inherited.empty()) candidates[node] = std::move(inherited);
  }

  // Every result gets its first choice before any gets its second.
  std::vector<int64_t> pairing(graph.parameters.size(), -1);
  std::vector<bool> paired(graph.results.size());
  for (int64_t choice = 0; choice < kMostCandidates; ++choice) {
    for (size_t i = 0; i < graph.results.size(); ++i) {
      const Value& result = graph.results[i];
      const Dims& options = candidates[result.node()];
      if (paired[i] || choice >= options.size() || pairing[options[choice]] >= 0) continue;
      const Value& parameter = graph.parameters[options[choice]];
      if (parameter.dtype() == result.dtype() && parameter.shape() == result.shape()) {
        pairing[options[choice]] = static_cast<int64_t>(i);
        paired[i] = true;
      }
    }
  }
  return pairing;
}

}  // namespace tpu::ir
