#include "lower/pipeline.h"

#include "lower/attention.h"
#include "lower/expand.h"
#include "lower/linalg.h"

namespace tpu::lower {

using namespace ir;

Pass rewriting(std::string_view name, Rule rule) {
  return {name, [rule = std::move(rule)](const Graph& graph) { return rewrite(graph, rule); }};
}

Pass rewriting(std::string_view name, Op op, Rule rule) {
  return rewriting(name, [op, rule = std::move(rule)](const Node& node, const Values& operands) {
    return node.op == op ? rule(node, operands) : Value();
  });
}

Graph run(const Passes& passes, Graph graph, const Observer& observer) {
  if (observer) observer("as closed", graph);
  for (const Pass& pass : passes) {
    graph = pass.run(graph);
    if (observer) observer(str("after ", pass.name), graph);
  }
  return graph;
}

Passes between_common_passes(const Passes& own) {
  // These come first, because what they build is of interest to a platform: the short sorts of a
  // top-k may go to its kernel, and it may treat all updates alike.
  Passes passes{rewriting("expand-linalg", Op::Linalg, expand_linalg),
                rewriting("expand-calls", Op::Call, expand_call),
                rewriting("expand-top-k", Op::Slice, expand_top_k),
                rewriting("expand-updates", Op::Update, expand_update),
                rewriting("expand-single-scatters", Op::Scatter, expand_single_scatter),
                rewriting("expand-log-scans", Op::Scan, expand_log_scan)};
  passes.insert(passes.end(), own.begin(), own.end());
  // These come last, because they take apart the whole nodes for which the platform had no better
  // way. Until then it can also tell their cost from their op.
  passes.insert(passes.end(),
                {rewriting("expand-attention", Op::Attention, dense_attention),
                 rewriting("expand-collectives", Op::Collective, expand_reduction_across_ranks),
                 rewriting("expand-threefry", Op::Threefry, expand_threefry)});
  return passes;
}

}  // namespace tpu::lower
