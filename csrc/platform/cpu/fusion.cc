#include "platform/cpu/fusion.h"

#include <unordered_map>
#include <unordered_set>

#include "ir/build/math.h"

namespace tpu::platform {
namespace {

using namespace ir;

Value barrier(const Value& x) { return make(Op::Barrier, x.dtype(), x.shape(), {x}); }

bool is_fused_freely(Op op) {
  return is_elementwise(op) || op == Op::Reshape || op == Op::Broadcast || op == Op::Bitcast;
}

// Each element takes a hundred operations or a call, which XLA would yet repeat for every reader.
bool is_costly(Op op) { return op == Op::Threefry || op == Op::Sin || op == Op::Cos; }

}  // namespace

Graph limit_fusion(const Graph& graph) {
  // Recomputing a value is worse than storing it once it reads this many others of its size.
  constexpr int64_t kMostSources = 3;
  // The time to compile a fusion grows faster than its length.
  constexpr int64_t kLongestChain = 96;
  // What it takes to compute a node from values that are stored.
  struct Expression {
    InlineVector<const Node*, kMostSources> sources;
    int64_t chain = 0;
    bool costly = false;
  };

  // A large result is stored in any case, so its readers need not compute it again.
  constexpr int64_t kLargeResult = 1 << 15;
  std::unordered_set<const Node*> stored;
  for (const Value& result : graph.results) {
    if (is_elementwise(result->op) && result.numel() >= kLargeResult) stored.insert(result.node());
  }

  const auto uses = count_uses(graph);
  std::unordered_map<const Node*, Expression> expressions;
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    auto& [sources, chain, costly] = expressions[&node];
    if (!is_fused_freely(node.op)) {
      if (!node.shape.empty() && node.op != Op::Iota) sources = {&node};
      return Value();
    }
    for (const Value& operand : node.operands) {
      const Expression& inner = expressions[operand.node()];
      chain = std::max(chain, inner.chain + 1);
      if (operand.numel() != product(node.shape)) continue;
      costly = costly || inner.costly;
      for (const Node* source : inner.sources) {
        if (sources.size() < kMostSources && !sources.contains(source)) sources.push_back(source);
      }
    }
    costly = costly || is_costly(node.op);
    const bool recomputed =
        (costly || sources.size() == kMostSources || stored.contains(&node)) && uses.at(&node) > 1;
    if (!recomputed && (chain < kLongestChain || node.op == Op::Broadcast)) return Value();
    sources = {&node};
    chain = 0;
    costly = false;
    return barrier(with_operands(node, operands));
  });
}

bool has_small_loops(const Graph& graph) {
  constexpr int64_t kSmallLoop = 1 << 15;
  int64_t excess = 0;
  for (const Node* node : all_nodes(graph)) {
    if (node->op == Op::Reduce || node->op == Op::Pool) {
      excess += node->operands[0].numel() - kSmallLoop;
    } else if (!node->shape.empty() &&
               (is_elementwise(node->op) || node->op == Op::Transpose || node->op == Op::Gather)) {
      excess += product(node->shape) - kSmallLoop;
    }
  }
  return excess < 0;
}

Value separate_update(const Node& node, const Values& operands) {
  if (node.op != Op::DynamicUpdate && node.op != Op::Scatter) return {};
  constexpr int64_t kLargeFill = 256 << 10;
  Values stored = operands;
  for (int64_t i = 1; i < stored.size(); ++i) {
    const Value& fill = stored[i]->op == Op::Broadcast ? stored[i]->operands[0] : stored[i];
    if (fill->op != Op::Constant) stored[i] = barrier(stored[i]);
  }
  // XLA would make one array of zeros for all the scatters into such, and copy it for each.
  const Value& target = operands[0];
  if (target->op == Op::Broadcast && target->operands[0].rank() == 0 &&
      target.bytes() >= kLargeFill)
    stored[0] = broadcast_to(after(target->operands[0], stored[1]), target.shape());
  // Fused into a reader, the update would be done twice, and so could not be done in place.
  return barrier(with_operands(node, std::move(stored)));
}

Value fold_rows_into_lanes(const Node& node, const Values& operands) {
  constexpr int64_t kLanes = 16, kShortestRow = 4 * kLanes, kLeastElements = 1 << 14;
  const auto& [combiner, axes] = node.as<attr::Reduce>();
  const Value& x = operands[0];
  const int64_t last = x.rank() - 1;
  if ((combiner != Op::Max && combiner != Op::Min) || x.dtype() == DType::Bool ||
      !axes.contains(last) || x.size(last) < kShortestRow || x.numel() < kLeastElements) {
    return {};
  }
  const int64_t rest = x.size(last) % kLanes, whole = x.size(last) - rest;
  Dims shape = x.shape();
  shape.back() = whole / kLanes;
  shape.push_back(kLanes);
  const Value lanes = barrier(reduce(combiner, reshape(narrow(x, last, 0, whole), shape), {last}));
  const Value most = reduce(combiner, lanes, axes);
  return rest == 0 ? most
                   : combine(combiner, most, reduce(combiner, narrow(x, last, whole, rest), axes));
}

}  // namespace tpu::platform
