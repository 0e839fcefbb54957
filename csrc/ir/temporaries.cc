#include "ir/temporaries.h"

#include <unordered_set>

#include "ir/results.h"

namespace tpu::ir {
namespace {

bool is_view(Op op) {
  return op == Op::Broadcast || op == Op::Reshape || op == Op::Slice || op == Op::Transpose ||
         op == Op::Iota || op == Op::After || op == Op::Bitcast;
}

bool is_update(Op op) { return op == Op::Update || op == Op::DynamicUpdate || op == Op::Scatter; }

}  // namespace

int64_t estimate_temporary_bytes(const Graph& graph) {
  std::vector<const Node*> order = topological_order(graph);
  std::ranges::stable_sort(order, {}, &Node::serial);
  const auto uses = count_uses(graph);
  std::unordered_set<const Node*> results;
  for (const Value& result : graph.results) results.insert(result.node());

  // Backwards, so that a fused node passes the time of its user on to its operands.
  std::unordered_map<const Node*, int64_t> last_use;
  std::vector<int64_t> changes(order.size() + 1);
  for (int64_t time = std::ssize(order) - 1; time >= 0; --time) {
    const Node* node = order[time];
    const auto used = uses.find(node);
    const bool is_result = results.contains(node);
    const bool is_fused =
        !is_result && (is_view(node->op) ||
                       (is_elementwise(node->op) && used != uses.end() && used->second == 1));
    const bool is_in_place = is_update(node->op) && uses.at(node->operands[0].node()) == 1;
    const int64_t end = std::max(last_use[node], time);
    for (int64_t i = 0; i < node->operands.size(); ++i) {
      const Node* operand = node->operands[i].node();
      const bool is_kept = is_fused || (is_in_place && i == 0);
      last_use[operand] = std::max(last_use[operand], is_kept ? end : time);
      if (is_result && i == 0 && (is_in_place || node->op == Op::Reshape)) results.insert(operand);
    }
    int64_t inner = 0;
    if (has_regions(node->op)) {
      for (const Graph* region : regions_of(*node))
        inner = std::max(inner, estimate_temporary_bytes(*region));
    }
    const int64_t own =
        is_fused || is_in_place || is_result || node->operands.empty() ? 0 : Value(node).bytes();
    changes[time] += own + inner;
    changes[time + 1] -= inner;
    changes[end + 1] -= own;
  }
  int64_t alive = 0, most = 0;
  for (const int64_t change : changes) most = std::max(most, alive += change);
  return most;
}

}  // namespace tpu::ir
