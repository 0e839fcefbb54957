#include "ir/flops.h"

#include "ir/build/builder.h"

namespace tpu::ir {
namespace {

double attention_flops(const Node& node, int64_t result) {
  const Attention in = Attention::of(node, node.operands);
  int64_t pairs = 0;
  for (int64_t row = 0; row < in.query.size(2); ++row) {
    const int64_t end = std::min(row + in.ahead + 1, in.key.size(2));
    pairs += std::max<int64_t>(end - std::max<int64_t>(row - in.behind, 0), 0);
  }
  // The depths of the products that each result adds.
  const int64_t key = in.key.size(3), value = in.value.size(3);
  const Dims depths = in.output_grad ? Dims{value + key, key, value, 0} : Dims{key + value, 0};
  return 2.0 * static_cast<double>(in.query.size(0) * in.query.size(1) * pairs) *
         static_cast<double>(depths[result]);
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
    case Op::PackedMatmul:
      return sums(in[0].numel(), node.shape.back());
    case Op::Convolve: {
      double flops = sums(product(node.shape), in[1].numel() / in[1].size(0));
      // The zeros between the elements of a dilated input are not multiplied.
      for (const Slide& slide : node.as<attr::Convolve>().slides)
        flops /= static_cast<double>(slide.input_dilation);
      return flops;
    }
    case Op::Result:
      return in[0]->op == Op::Attention
                 ? attention_flops(*in[0].node(), node.as<attr::Result>().index)
                 : 0;
    case Op::Call:
      return node.as<attr::Call>().function->flops;
    default:
      return 0;
  }
}

// For the parameters of regions that stay as they are, the values from outside all regions.
using Bindings = std::unordered_map<const Node*, const Node*>;

// Those of ir::for_loop, if they are a number.
double turns_of(const Graph& condition, const Bindings& bindings) {
  const Node* test = condition.results[0].node();
  if (test->op != Op::Less || test->operands[0]->op != Op::Parameter) return 1;
  const Node* limit = test->operands[1].node();
  if (bindings.contains(limit)) limit = bindings.at(limit);
  const bool known = limit->op == Op::Scalar || limit->op == Op::Constant;
  return known && is(limit->dtype, kInteger) ? static_cast<double>(limit->as<attr::Literal>().bits)
                                             : 1;
}

double count_flops(const Graph& graph, Bindings& bindings) {
  double total = 0;
  for (const Node* node : topological_order(graph)) {
    total += own_flops(*node);
    const auto regions = regions_of(*node);
    if (regions.empty()) continue;
    for (int64_t i = node->op == Op::Loop ? std::ssize(regions[1]->results) : 0;
         i < node->operands.size(); ++i) {
      const Node* given = node->operands[i].node();
      if (bindings.contains(given)) given = bindings.at(given);
      for (const Graph* region : regions) bindings[region->parameters[i].node()] = given;
    }
    const double second = count_flops(*regions[1], bindings);
    total += node->op == Op::Loop ? turns_of(*regions[0], bindings) * second
                                  : std::max(count_flops(*regions[0], bindings), second);
  }
  return total;
}

}  // namespace

double count_flops(const Graph& graph) {
  Bindings bindings;
  return count_flops(graph, bindings);
}

}  // namespace tpu::ir
