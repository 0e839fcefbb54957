#include "target/stablehlo.h"

#include <unordered_map>

#include "ir/math.h"
#include "support/error.h"
#include "target/cpu.h"

namespace tpu::target {
namespace {

using namespace ir;

std::string tensor_type(DType dtype, const Dims& shape) {
  return str("tensor<", join(shape, "x"), shape.empty() ? "" : "x", info(dtype).mlir_name, ">");
}

std::string type_of(const Value& value) { return tensor_type(value.dtype(), value.shape()); }

std::string array(const Dims& items) {
  return items.empty() ? "array<i64>" : str("array<i64: ", join(items), ">");
}

std::string constant_attribute(const Node& node) {
  std::string hex;
  for (int64_t byte = 0; byte < width(node.dtype); ++byte) {
    for (const int shift : {4, 0})
      hex += "0123456789ABCDEF"[(node.attributes[0] >> (8 * byte + shift)) & 15];
  }
  return str("value = dense<\"0x", hex, "\"> : ", tensor_type(node.dtype, {}));
}

std::string comparison_attribute(Op op) {
  constexpr std::array kDirections = {"EQ", "NE", "LT", "LE"};
  return str("comparison_direction = #stablehlo<comparison_direction ",
             kDirections[static_cast<int>(op) - static_cast<int>(Op::Equal)], ">");
}

std::string slice_attributes(const Node& node) {
  Dims limit = node.attributes;
  for (int64_t axis = 0; axis < limit.size(); ++axis) limit[axis] += node.shape[axis];
  return str("start_indices = ", array(node.attributes), ", limit_indices = ", array(limit),
             ", strides = ", array(Dims(limit.size(), 1)));
}

std::string scan_attributes(const Node& node) {
  const int64_t axis = node.attributes[1];
  Dims window(node.shape.size(), 1);
  window[axis] = node.shape[axis];
  std::vector<Dims> padding;
  for (const int64_t size : window) padding.push_back({size - 1, 0});
  return str("window_dimensions = ", array(window), ", padding = dense<", padding,
             "> : ", tensor_type(DType::S64, {window.size(), 2}));
}

std::string matmul_attributes(const Node& node) {
  constexpr std::array kPrecisions = {"DEFAULT", "HIGH", "HIGHEST"};
  const int64_t rank = node.shape.size();
  const Dims batch = all_axes(rank - 2);
  const std::string precision = str("#stablehlo<precision ", kPrecisions[node.attributes[2]], ">");
  return str("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ", batch,
             ", rhs_batching_dimensions = ", batch, ", lhs_contracting_dimensions = [",
             rank - 1 - node.attributes[0], "], rhs_contracting_dimensions = [",
             rank - 2 + node.attributes[1], "]>, precision_config = [", precision, ", ", precision,
             "]");
}

std::string kernel_attributes(const Node& node) {
  const bool in_place = static_cast<CpuKernel>(node.attributes[0]) == CpuKernel::UpdateInPlace;
  return str(
      "call_target_name = \"", kCpuKernelNames[node.attributes[0]], "\", api_version = 4 : i32",
      in_place ? ", output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices "
                 "= [], operand_index = 0, operand_tuple_indices = []>]"
               : "");
}

// The axes of a gathered value that come from the operand rather than from the indices.
Dims window_axes(int64_t rank, const Dims& axes, int64_t index_rank) {
  Dims index_axes = all_axes(index_rank);
  for (int64_t& axis : index_axes) axis += index_position(axes);
  return remove_axes(all_axes(rank), index_axes);
}

// StableHLO takes the indices as one value, stacked along a last axis.
Value stack(const Values& indices) {
  DType dtype = DType::S32;
  for (const Value& index : indices) dtype = width(index.dtype()) == 8 ? DType::S64 : dtype;
  Values columns;
  for (const Value& index : indices)
    columns.push_back(unsqueeze(convert(index, dtype), index.rank()));
  return concat(columns, indices[0].rank());
}

// Gives each node exactly the operands of its StableHLO op.
Value with_explicit_operands(const Node& node, Values operands) {
  if (is_elementwise(node.op)) {
    for (Value& operand : operands) operand = broadcast_to(operand, node.shape);
  } else if (node.op == Op::Reduce || node.op == Op::Scan) {
    operands.push_back(identity_of(node.combiner(), node.dtype));
  } else if (node.op == Op::Gather) {
    operands = {operands[0], stack(operands.slice(1, operands.size()))};
  } else if (node.op == Op::Scatter) {
    operands = {operands[0], stack(operands.slice(2, operands.size())), operands[1]};
  }
  return with_operands(node, std::move(operands));
}

Graph region(const std::vector<DType>& dtypes,
             const std::function<Value(const Value&, const Value&)>& body) {
  Graph graph;
  for (const DType dtype : dtypes) graph.parameters.push_back(make(Op::Parameter, dtype, {}));
  graph.results = {body(graph.parameters[0], graph.parameters[1])};
  return graph;
}

Graph combiner_region(const Node& node) {
  return region({node.dtype, node.dtype}, [&](const Value& a, const Value& b) {
    return node.combiner() == Op::Select ? b : binary(node.combiner(), a, b);
  });
}

Graph comparator_region(const Node& node) {
  const DType key = node.operands[0].dtype();
  const DType position = node.operands[1].dtype();
  return region({key, key, position, position}, [&](Value a, Value b) {
    if (node.attributes[1] != 0) std::swap(a, b);
    return is(key, kFloat) ? (a < b) | (isnan(b) & ~isnan(a)) : a < b;
  });
}

// Prints the body of a function or of a region. Identical lines are printed once.
class BlockPrinter {
 public:
  // The names of a region differ from those of its function by `prefix`.
  BlockPrinter(const Graph& graph, std::string prefix) : prefix_(std::move(prefix)) {
    for (const Value& parameter : graph.parameters) {
      const std::string name = str('%', prefix_, "arg", parameters_.size());
      names_[parameter.node()] = name;
      parameters_.push_back(str(name, ": ", type_of(parameter)));
    }
    for (const Node* node : topological_order(graph)) {
      if (node->op != Op::Parameter) print(*node);
    }
    results_ = Values(graph.results.begin(), graph.results.end());
  }

  std::vector<std::string>& parameters() { return parameters_; }
  std::string result_types() const { return types(results_); }
  std::string body(std::string_view terminator) const {
    return str(lines_, "  \"", terminator, "\"(", names(results_), ") : (", types(results_),
               ") -> ()\n");
  }

 private:
  std::string names(const Values& values) const {
    return join(values |
                std::views::transform([&](const Value& v) { return names_.at(v.node()); }));
  }
  static std::string types(const Values& values) {
    return join(values | std::views::transform(type_of));
  }

  static std::string region_text(const Node& node) {
    const bool combines = node.op == Op::Reduce || node.op == Op::Scan || node.op == Op::Scatter;
    if (!combines && node.op != Op::Sort) return "";
    BlockPrinter block(combines ? combiner_region(node) : comparator_region(node), "r");
    return str(" ({\n  ^bb0(", join(block.parameters()), "):\n", block.body("stablehlo.return"),
               "  })");
  }

  static std::string attributes(const Node& node) {
    if (is_comparison(node.op)) return comparison_attribute(node.op);
    switch (node.op) {
      case Op::Constant:
        return constant_attribute(node);
      case Op::Iota:
        return "iota_dimension = 0 : i64";
      case Op::Transpose:
        return str("permutation = ", array(node.attributes));
      case Op::Broadcast:
        return str("broadcast_dimensions = ", array(node.attributes));
      case Op::Slice:
        return slice_attributes(node);
      case Op::DynamicSlice:
        return str("slice_sizes = ", array(node.shape));
      case Op::Concat:
        return str("dimension = ", node.attributes[0], " : i64");
      case Op::Reverse:
        return str("dimensions = ", array(node.attributes));
      case Op::Reduce:
        return str("dimensions = ", array(node.combined_axes()));
      case Op::Scan:
        return scan_attributes(node);
      case Op::Sort:
        return str("dimension = ", node.attributes[0], " : i64, is_stable = true");
      case Op::Matmul:
        return matmul_attributes(node);
      case Op::Gather: {
        const Dims& axes = node.attributes;
        const int64_t index_rank = node.operands[1].rank() - 1;
        Dims sizes = node.operands[0].shape();
        for (const int64_t axis : axes) sizes[axis] = 1;
        return str("dimension_numbers = #stablehlo.gather<offset_dims = ",
                   window_axes(node.shape.size(), axes, index_rank),
                   ", collapsed_slice_dims = ", axes, ", start_index_map = ", axes,
                   ", index_vector_dim = ", index_rank, ">, slice_sizes = ", array(sizes));
      }
      case Op::Scatter: {
        const Dims axes = node.combined_axes();
        const int64_t index_rank = node.operands[1].rank() - 1;
        return str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
                   window_axes(node.operands[2].rank(), axes, index_rank),
                   ", inserted_window_dims = ", axes, ", scatter_dims_to_operand_dims = ", axes,
                   ", index_vector_dim = ", index_rank, ">");
      }
      case Op::Kernel:
        return kernel_attributes(node);
      default:
        return "";
    }
  }

  void print(const Node& node) {
    TPU_REQUIRE(!info(node.op).mlir_name.empty(), info(node.op).name, " has no StableHLO form");
    // A sort yields both of its operands, and the node picks one.
    const bool pair = node.op == Op::Sort;
    const std::string listed = attributes(node);
    const std::string line =
        str('"', info(node.op).mlir_name, "\"(", names(node.operands), ')', region_text(node),
            listed.empty() ? "" : str(" {", listed, '}'), " : (", types(node.operands), ") -> ",
            pair ? str('(', types(node.operands), ')') : tensor_type(node.dtype, node.shape));
    const auto [entry, added] = printed_.try_emplace(line, str('%', prefix_, printed_.size()));
    if (added) lines_ += str("  ", entry->second, pair ? ":2" : "", " = ", line, '\n');
    names_[&node] = pair ? str(entry->second, '#', node.attributes[2]) : entry->second;
  }

  std::string prefix_;
  std::vector<std::string> parameters_;
  std::unordered_map<const Node*, std::string> names_;
  std::unordered_map<std::string, std::string> printed_;
  std::string lines_;
  Values results_;
};

}  // namespace

std::string print_stablehlo(const Graph& graph, const std::vector<int64_t>& donations) {
  BlockPrinter block(rewrite(graph, with_explicit_operands), "");
  std::vector<std::string>& parameters = block.parameters();
  for (size_t i = 0; i < donations.size(); ++i) {
    if (donations[i] >= 0) parameters[i] += str(" {tf.aliasing_output = ", donations[i], " : i32}");
  }
  return str("module @torch_tpu {\nfunc.func @main(", join(parameters), ") -> (",
             block.result_types(), ") {\n", block.body("func.return"), "}\n}\n");
}

}  // namespace tpu::target
