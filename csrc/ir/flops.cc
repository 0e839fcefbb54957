#include "ir/flops.h"

#include <bit>
#include <utility>

#include "ir/build/builder.h"

namespace tpu::ir {
namespace {

double attention_flops(const Node& node) {
  const Attention in = Attention::of(node, node.operands);
  int64_t pairs = 0;
  for (int64_t row = 0; row < in.query.size(2); ++row) {
    const int64_t end = std::min(row + in.ahead + 1, in.key.size(2));
    pairs += std::max<int64_t>(end - std::max<int64_t>(row - in.behind, 0), 0);
  }
  // The depths of the products that each result adds, in the order of Attention::Result.
  const int64_t key = in.key.size(3), value = in.value.size(3);
  const std::array<int64_t, 5> depths = {key + value, 0, value + key, key, value};
  return 2.0 * static_cast<double>(in.query.size(0) * in.query.size(1) * pairs) *
         static_cast<double>(depths.at(static_cast<size_t>(Attention::result_of(node))));
}

double own_flops(const Node& node) {
  const auto sums = [](int64_t count, int64_t length) {
    return 2.0 * static_cast<double>(count) * static_cast<double>(length);
  };
  const Values& in = node.operands;
  switch (node.op) {
    case Op::Matmul:
      return sums(product(node.shape), in[0].size(node.as<attr::Matmul>().transposed_a ? -2 : -1));
    case Op::RaggedMatmul:
      return sums(in[0].numel(), node.shape.back());
    case Op::Convolve: {
      double flops = sums(product(node.shape), in[1].numel() / in[1].size(0));
      // The zeros between the elements of a dilated input are not multiplied.
      for (const Slide& slide : node.as<attr::Convolve>().slides)
        flops /= static_cast<double>(slide.input_dilation);
      return flops;
    }
    case Op::Attention:
      return attention_flops(node);
    case Op::Call:
      return node.as<attr::Call>().function->flops;
    default:
      return 0;
  }
}

double turns_of(const Node& loop) {
  const Value& condition = loop.operands.back();
  if (condition->op != Op::Less || condition->operands[0]->op != Op::Carried) return 1;
  const Value& limit = condition->operands[1];
  const bool known = limit->op == Op::Scalar || limit->op == Op::Constant;
  return known && is(limit.dtype(), kInteger) ? static_cast<double>(limit->as<attr::Literal>().bits)
                                              : 1;
}

}  // namespace

double count_flops(const Graph& graph) {
  const Nesting nesting = nesting_of(graph);
  const auto level_of = [&](const Node* node) {
    return static_cast<int64_t>(std::bit_width(nesting.at(node)));
  };
  const std::function<double(const Graph&, int64_t)> count = [&](const Graph& part, int64_t level) {
    double total = 0;
    const auto is_outside = [&](const Node* node) { return level_of(node) < level; };
    for (const Node* node : topological_order(part, is_outside)) {
      if (level_of(node) != level) continue;
      total += own_flops(*node);
      if (node->op != Op::Loop) continue;
      const Graph body{.results = {node->operands.begin(), node->operands.end()}};
      total += turns_of(*node) * count(body, node->as<attr::Loop>().depth + 1);
    }
    return total;
  };
  return count(graph, 0);
}

}  // namespace tpu::ir
