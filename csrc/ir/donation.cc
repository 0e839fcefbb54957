#include "ir/donation.h"

namespace tpu::ir {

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
