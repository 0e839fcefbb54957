#include "ir/verify.h"

#include <unordered_set>

#include "ir/build/builder.h"
#include "ir/build/matrix.h"
#include "ir/build/packed_matmul.h"
#include "ir/build/paged_attention.h"
#include "ir/print.h"
#include "ir/results.h"

namespace tpu::ir {
namespace {

void require_operands(const Node& node, int64_t least, int64_t most) {
  TPU_REQUIRE(node.operands.size() >= least && node.operands.size() <= most, "it cannot have ",
              node.operands.size(), " operands");
}

Value elementwise_like(const Node& node) {
  const Values& in = node.operands;
  for (const Value& operand : in)
    TPU_REQUIRE(operand.rank() == 0 || operand.shape() == node.shape, "an operand has ",
                operand.shape());
  const int64_t count = node.op == Op::Threefry ? 4
                        : node.op == Op::Select ? 3
                        : node.op >= Op::Add    ? 2
                                                : 1;
  require_operands(node, count, count);
  if (node.op == Op::Convert) return convert(in[0], node.dtype);
  if (node.op == Op::Select) return where(in[0], in[1], in[2]);
  if (node.op == Op::Threefry) return threefry(in[0], in[1], in[2], in[3]);
  return count == 2 ? binary(node.op, in[0], in[1]) : unary(node.op, in[0]);
}

// The builders hold the rules of each op. So a node is right if they accept its operands and
// attributes, and give a value of its type.
Value built_like(const Node& node) {
  if (is_elementwise(node.op)) return elementwise_like(node);
  const auto in = [&](int64_t i) -> const Value& {
    require_operands(node, i + 1, INT64_MAX);
    return node.operands[i];
  };
  const auto from = [&](int64_t i) {
    require_operands(node, i, INT64_MAX);
    return node.operands.slice(i, node.operands.size());
  };
  const auto oriented = [](const Value& x, bool transposed) {
    TPU_REQUIRE(x.rank() >= 2, "expected matrices, but got ", x.shape());
    return transposed ? swap_last_axes(x) : x;
  };
  switch (node.op) {
    case Op::Constant:
    case Op::Scalar:
      node.as<attr::Literal>();
      return constant(0, node.dtype);
    case Op::Bitcast:
      return bitcast(in(0), node.dtype);
    case Op::Reshape:
      return reshape(in(0), node.shape);
    case Op::Transpose:
      return transpose(in(0), node.as<attr::Transpose>().permutation);
    case Op::Broadcast:
      return broadcast(in(0), node.shape, node.as<attr::Broadcast>().axes);
    case Op::Slice:
      return slice(in(0), node.as<attr::Offsets>().start, node.shape);
    case Op::Update:
      return update(in(0), in(1), node.as<attr::Offsets>().start);
    case Op::DynamicSlice:
      return dynamic_slice(in(0), from(1), node.shape);
    case Op::DynamicUpdate:
      return dynamic_update(in(0), in(1), from(2));
    case Op::Concat:
      return concat(node.operands, node.as<attr::Concat>().axis);
    case Op::Reverse:
      return reverse(in(0), node.as<attr::Reverse>().axes);
    case Op::Reduce:
      return reduce(node.as<attr::Reduce>().combiner, in(0), node.as<attr::Reduce>().axes);
    case Op::Scan:
      return scan(node.as<attr::Scan>().combiner, in(0), node.as<attr::Scan>().axis);
    case Op::Matmul: {
      const auto& [transposed_a, transposed_b, precision] = node.as<attr::Matmul>();
      return matmul(oriented(in(0), transposed_a), oriented(in(1), transposed_b), precision);
    }
    case Op::RaggedMatmul: {
      const auto& product = node.as<attr::Matmul>();
      return ragged_matmul(in(0), oriented(in(1), product.transposed_b), in(2), product.precision);
    }
    case Op::Gather:
      return gather(in(0), node.as<attr::Gather>().axes, from(1));
    case Op::Scatter: {
      const auto& [combiner, axes] = node.as<attr::Scatter>();
      return scatter(combiner, in(0), axes, from(2), in(1));
    }
    case Op::Convolve: {
      const auto& [slides, precision, channel_groups, batch_groups] = node.as<attr::Convolve>();
      const Value wide = convolve(in(0), in(1), slides, precision, channel_groups, batch_groups);
      // A platform may have it round its result.
      return node.dtype == in(0).dtype() ? convert(wide, node.dtype) : wide;
    }
    case Op::Pool:
      return pool(node.as<attr::Pool>().combiner, in(0), node.as<attr::Pool>().slides);
    case Op::ArgPool:
      return arg_pool(in(0), in(1), node.as<attr::Pool>().slides);
    case Op::Fft:
      return fft(in(0), node.as<attr::Fft>().transform,
                 std::max(in(0).size(-1), Value(&node).size(-1)));
    case Op::Collective:
      return exchange(node.as<Collective>(), in(0));
    case Op::Check:
      return reshape(unary(Op::Not, in(0)), {});
    case Op::After:
      return after(in(0), in(1));
    case Op::Result:
      return result(in(0), node.as<attr::Result>().index);
    case Op::Sort:
      return sort(in(0), node.as<attr::Sort>().axis, false).values->operands[0];
    case Op::Attention:
      require_operands(node, 4, INT64_MAX);
      return Attention::of(node, node.operands).build()[0]->operands[0];
    case Op::Linalg:
      require_operands(node, node.as<attr::Linalg>().applies_factors() ? 2 : 1, 3);
      matrix::linalg(node.as<attr::Linalg>(), node.operands);
      return Value(&node);
    case Op::PagedAttention: {
      const auto& form = node.as<attr::PagedAttention>();
      require_operands(node, 6 + form.has_soft_cap + form.has_sinks, 8);
      return PagedAttention::of(node, node.operands).build();
    }
    case Op::PackedMatmul: {
      const auto& form = node.as<attr::PackedMatmul>();
      require_operands(node, 3 + form.has_offsets + form.is_ragged, 5);
      return PackedMatmul::of(node, node.operands).build();
    }
    case Op::Barrier:
      return in(0);
    default:
      return Value(&node);
  }
}

void require_types(const auto& values, const auto& expected, std::string_view what) {
  const auto same = [](const Value& a, const Value& b) {
    return a.dtype() == b.dtype() && a.shape() == b.shape();
  };
  TPU_REQUIRE(std::ranges::equal(values, expected, same), "the ", what, " have the wrong types");
}

void verify_regions(const Node& node) {
  const auto regions = regions_of(node);
  TPU_REQUIRE(regions.size() == 2, "it has no regions");
  for (const Graph* region : regions) {
    require_types(region->parameters, node.operands, "parameters of a region");
    ir::verify(*region);
  }
  const Values flag{constant(0, DType::Bool)};
  const int64_t count = node.op == Op::Loop ? std::ssize(regions[1]->results) : 1;
  require_operands(node, count, INT64_MAX);
  const Values first = node.operands.slice(0, count);
  if (node.op == Op::Loop) {
    require_types(regions[0]->results, flag, "results of the condition");
    require_types(regions[1]->results, first, "results of the body");
  } else {
    require_types(first, flag, "operands that choose");
    require_types(regions[0]->results, regions[1]->results, "results of one side");
  }
}

void verify(const Node& node) {
  TPU_REQUIRE(node.op != Op::Tuple, "a tuple must not outlast its pass");
  for (const Value& operand : node.operands) {
    TPU_REQUIRE(has_several_results(operand->op) == (node.op == Op::Result),
                "a node with several results must be used through Result nodes, and no other");
  }
  if (has_regions(node.op)) verify_regions(node);
  TPU_REQUIRE(std::ranges::all_of(node.shape, [](int64_t size) { return size >= 0; }),
              "a size is negative");
  const Value expected = built_like(node);
  TPU_REQUIRE(expected.dtype() == node.dtype && expected.shape() == node.shape,
              "its type should be ", to_text(expected.dtype(), expected.shape()));
}

}  // namespace

void verify(const Graph& graph) {
  std::unordered_set<const Node*> parameters;
  for (const Value& parameter : graph.parameters) {
    TPU_REQUIRE(parameter->op == Op::Parameter && parameters.insert(parameter.node()).second,
                "the parameters of a graph must be distinct Parameter nodes");
  }
  for (const Node* node : topological_order(graph)) {
    try {
      const bool is_open = node->op == Op::Data || node->op == Op::Scalar ||
                           (node->op == Op::Parameter && !parameters.contains(node));
      TPU_REQUIRE(!is_open, "it is a leaf that is neither a constant nor among the parameters");
      verify(*node);
    } catch (const std::bad_variant_access&) {
      fail(to_text(*node), " has the attributes of another op");
    } catch (const Error& error) {
      fail(to_text(*node), " is invalid: ", error.what());
    }
  }
}

}  // namespace tpu::ir
