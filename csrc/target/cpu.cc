#include "target/cpu.h"

#include <unordered_map>

#include "ir/collective.h"
#include "ir/math.h"

namespace tpu::target {
namespace {

using namespace ir;

constexpr int64_t kMostRows = 16;

Value call(CpuKernel kernel, DType dtype, const Dims& shape, Values operands) {
  return make(Op::Kernel, dtype, shape, std::move(operands), {static_cast<int64_t>(kernel)});
}

bool kernels_read(const Value& x) { return x.dtype() == DType::BF16 || x.dtype() == DType::F32; }

// When a few rows meet a large matrix, as in decoding, XLA is many times slower than memory
// allows: it packs the matrix, and widens it if it is bfloat16, on every call.
Value few_row_product(const Node& node, const Values& operands) {
  constexpr int64_t kSmallestMatrix = 1 << 14;
  const Value& matrix = operands[1];
  if (!kernels_read(matrix) || matrix.rank() != 2 || node.shape[0] > kMostRows ||
      matrix.numel() < kSmallestMatrix) {
    return {};
  }
  const Value rows = node.attributes[0] != 0 ? swap_last_axes(operands[0]) : operands[0];
  return call(node.attributes[1] != 0 ? CpuKernel::RowsTimesTransposed : CpuKernel::RowsTimesMatrix,
              node.dtype, node.shape, {widen(rows), matrix});
}

// Reads only the keys that are there, where the expansion would mask all of their padding.
Value few_query_attention(const Node& node, const Values& operands) {
  const Attention in = Attention::of(node, operands);
  if (Attention::result_of(node) != Attention::Result::Output || !kernels_read(in.query) ||
      in.query.size(2) > kMostRows || in.query_segments || in.behind != Attention::kUnlimited ||
      (in.ahead != 0 && in.ahead != Attention::kUnlimited)) {
    return {};
  }
  const Values arguments{widen(in.query),
                         in.key,
                         in.value,
                         in.bias ? convert(in.bias, DType::F32) : zeros({1, 1, 1, 1}, DType::F32),
                         in.scale,
                         in.key_count ? in.key_count : integer_constant(in.key.size(2), DType::S32),
                         integer_constant(in.ahead == 0 ? 1 : 0, DType::S32)};
  return convert(call(CpuKernel::Attend, DType::F32, node.shape, arguments), node.dtype);
}

// XLA updates a narrow float by widening all of it, which for a cache of keys is most of a step.
Value narrow_update(const Node& node, const Values& operands) {
  const bool small_part = 2 * operands[1].numel() <= operands[0].numel();
  if (wide(node.dtype) == node.dtype || !small_part || operands[2].dtype() != DType::S32) return {};
  return call(CpuKernel::UpdateInPlace, node.dtype, node.shape, operands);
}

Value ragged_product(const Node& node, Values operands) {
  if (!kernels_read(operands[0])) return {};
  operands.push_back(integer_constant(node.attributes[0], DType::S32));
  return call(CpuKernel::RaggedMatmul, node.dtype, node.shape, std::move(operands));
}

// XLA runs independent kernels in any order, so each takes the result of the one before.
Value carried_collective(const Node& node, const Value& x, const Value& previous) {
  const Collective collective = Collective::of(node);
  const auto number = [](auto value) {
    return integer_constant(static_cast<int64_t>(value), DType::S64);
  };
  return call(CpuKernel::Collective, node.dtype, node.shape,
              {x, number(node.dtype), number(collective.kind), number(collective.combiner),
               number(collective.group), previous ? previous : x});
}

Value barrier(const Value& x) { return make(Op::Barrier, x.dtype(), x.shape(), {x}); }

bool is_fused_freely(Op op) {
  return is_elementwise(op) || op == Op::Reshape || op == Op::Broadcast || op == Op::Bitcast;
}

}  // namespace

Graph use_cpu_kernels(const Graph& graph) {
  Value latest_collective;
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    if (node.op == Op::Matmul) return few_row_product(node, operands);
    if (node.op == Op::Attention) return few_query_attention(node, operands);
    if (node.op == Op::RaggedMatmul) return ragged_product(node, operands);
    // Between the devices of one process, XLA's own collectives work.
    if (node.op == Op::Collective && Collective::of(node).group != 0)
      return latest_collective = carried_collective(node, operands[0], latest_collective);
    return node.op == Op::DynamicUpdate ? narrow_update(node, operands) : Value();
  });
}

Graph limit_fusion(const Graph& graph) {
  // Recomputing a value is worse than storing it once it reads this many others of its size.
  constexpr int64_t kMostSources = 3;
  // The time to compile a fusion grows faster than its length.
  constexpr int64_t kLongestChain = 96;
  // What it takes to compute a node from values that are stored.
  struct Expression {
    InlineVector<const Node*, kMostSources> sources;
    int64_t chain = 0;
  };

  std::unordered_map<const Node*, int> uses;
  for (const Node* node : topological_order(graph)) {
    for (const Value& operand : node->operands) ++uses[operand.node()];
  }
  std::unordered_map<const Node*, Expression> expressions;
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    auto& [sources, chain] = expressions[&node];
    if (!is_fused_freely(node.op)) {
      if (!node.shape.empty() && node.op != Op::Iota) sources = {&node};
      return Value();
    }
    for (const Value& operand : node.operands) {
      const Expression& inner = expressions[operand.node()];
      chain = std::max(chain, inner.chain + 1);
      if (operand.numel() != product(node.shape)) continue;
      for (const Node* source : inner.sources) {
        if (sources.size() < kMostSources && !sources.contains(source)) sources.push_back(source);
      }
    }
    // Random bits read nothing, but are a hundred operations each.
    while (node.op == Op::Threefry && sources.size() < kMostSources) sources.push_back(&node);
    const bool recomputed = sources.size() == kMostSources && uses[&node] > 1;
    if (!recomputed && (chain < kLongestChain || node.op == Op::Broadcast)) return Value();
    sources = {&node};
    chain = 0;
    return barrier(with_operands(node, operands));
  });
}

Value separate_update(const Node& node, const Values& operands) {
  if (node.op != Op::DynamicUpdate && node.op != Op::Scatter) return {};
  Values stored = operands;
  for (int64_t i = 1; i < stored.size(); ++i) {
    const Value& fill = stored[i]->op == Op::Broadcast ? stored[i]->operands[0] : stored[i];
    if (fill->op != Op::Constant) stored[i] = barrier(stored[i]);
  }
  // Fused into a reader, the update would be done twice, and so could not be done in place.
  return barrier(with_operands(node, std::move(stored)));
}

}  // namespace tpu::target
