#include "lower/stablehlo/attributes.h"

#include "ir/build/builder.h"
#include "support/text.h"

namespace tpu::lower {
namespace {

using namespace ir;

std::string_view word_for(Precision precision) {
  return std::array{"DEFAULT", "HIGH", "HIGHEST"}.at(static_cast<size_t>(precision));
}

std::string array(const Dims& items) {
  return items.empty() ? "array<i64>" : str("array<i64: ", join(items), ">");
}

std::string constant_attribute(const Node& node) {
  std::string hex;
  for (int64_t byte = 0; byte < width(node.dtype); ++byte) {
    for (const int shift : {4, 0})
      hex += "0123456789ABCDEF"[(node.as<attr::Literal>().bits >> (8 * byte + shift)) & 15];
  }
  return str("value = dense<\"0x", hex, "\"> : ", tensor_type(node.dtype, {}));
}

// Without the type, XLA folds a comparison of two constants as if they were unsigned.
std::string comparison_attribute(Op op, DType dtype) {
  constexpr std::array kDirections = {"EQ", "NE", "LT", "LE"};
  return str("comparison_direction = #stablehlo<comparison_direction ",
             kDirections[static_cast<int>(op) - static_cast<int>(Op::Equal)],
             ">, compare_type = #stablehlo<comparison_type ",
             is(dtype, kInexact)  ? "FLOAT"
             : is(dtype, kSigned) ? "SIGNED"
                                  : "UNSIGNED",
             ">");
}

std::string slice_attributes(const Node& node) {
  const Dims& start = node.as<attr::Offsets>().start;
  Dims limit = start;
  for (int64_t axis = 0; axis < limit.size(); ++axis) limit[axis] += node.shape[axis];
  return str("start_indices = ", array(start), ", limit_indices = ", array(limit),
             ", strides = ", array(Dims(limit.size(), 1)));
}

std::string padding_attribute(const Slides& slides) {
  std::vector<Dims> padding;
  for (const Slide& slide : slides) padding.push_back({slide.low, slide.high});
  return str("padding = dense<", padding, "> : ", tensor_type(DType::S64, {std::ssize(slides), 2}));
}

std::string each(const Slides& slides, int64_t Slide::* field) {
  Dims items;
  for (const Slide& slide : slides) items.push_back(slide.*field);
  return array(items);
}

std::string pool_attributes(const Node& node) {
  Slides slides = node.op == Op::Scan ? Slides() : node.as<attr::Pool>().slides;
  slides.insert(slides.begin(), node.shape.size() - slides.size(), {});
  if (node.op == Op::Scan) {
    const int64_t axis = node.as<attr::Scan>().axis;
    slides[axis] = {.size = node.shape[axis], .low = node.shape[axis] - 1};
  }
  return str("window_dimensions = ", each(slides, &Slide::size),
             ", window_strides = ", each(slides, &Slide::stride),
             ", window_dilations = ", each(slides, &Slide::dilation),
             ", base_dilations = ", each(slides, &Slide::input_dilation), ", ",
             padding_attribute(slides));
}

std::string precision_attribute(Precision precision) {
  const std::string name = str("#stablehlo<precision ", word_for(precision), ">");
  return str("precision_config = [", name, ", ", name, "]");
}

std::string convolution_attributes(const Node& node) {
  const auto& [slides, precision, channel_groups, batch_groups] = node.as<attr::Convolve>();
  const std::string space = join(all_axes(std::ssize(slides)));
  return str("dimension_numbers = #stablehlo.conv<[b, f, ", space, "]x[o, i, ", space, "]->[b, f, ",
             space, "]>, window_strides = ", each(slides, &Slide::stride),
             ", lhs_dilation = ", each(slides, &Slide::input_dilation),
             ", rhs_dilation = ", each(slides, &Slide::dilation), ", ", padding_attribute(slides),
             ", feature_group_count = ", channel_groups,
             " : i64, batch_group_count = ", batch_groups, " : i64, ",
             precision_attribute(precision));
}

std::string fft_attributes(const Node& node) {
  constexpr std::array kTransforms = {"FFT", "IFFT", "RFFT", "IRFFT"};
  const int64_t length = std::max(node.shape.back(), node.operands[0].size(-1));
  return str("fft_type = #stablehlo<fft_type ",
             kTransforms.at(static_cast<size_t>(node.as<attr::Fft>().transform)),
             ">, fft_length = ", array({length}));
}

std::string matmul_attributes(const Node& node) {
  const int64_t rank = node.shape.size();
  const auto& [transposed_a, transposed_b, precision] = node.as<attr::Matmul>();
  const Dims batch = all_axes(rank - 2);
  return str("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ", batch,
             ", rhs_batching_dimensions = ", batch, ", lhs_contracting_dimensions = [",
             rank - (transposed_a ? 2 : 1), "], rhs_contracting_dimensions = [",
             rank - (transposed_b ? 1 : 2), "]>, ", precision_attribute(precision));
}

std::string ragged_matmul_attributes(const Node& node) {
  const auto& product = node.as<attr::Matmul>();
  const std::string precision = str("#chlo<precision ", word_for(product.precision), ">");
  const std::string axes =
      node.shape.size() == 2
          ? str("lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [",
                product.transposed_b ? 2 : 1,
                "], lhs_ragged_dimensions = [0], rhs_group_dimensions = [0]")
          : "lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [0], "
            "lhs_ragged_dimensions = [0]";
  return str("ragged_dot_dimension_numbers = #chlo.ragged_dot<", axes, ">, precision_config = [",
             precision, ", ", precision, "]");
}

std::string collective_attributes(const Collective& collective) {
  const int64_t size = collective.size;
  std::vector<Dims> groups;
  for (auto first = collective.replicas.begin(); first < collective.replicas.end(); first += size)
    groups.emplace_back(first, first + size);
  const std::array<std::string, 5> before = {
      "replica_groups", "all_gather_dim = 0 : i64, replica_groups",
      "scatter_dimension = 0 : i64, replica_groups",
      str("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = ", size,
          " : i64, replica_groups"),
      "source_target_pairs"};
  return str(before.at(static_cast<size_t>(collective.kind)), " = dense<", groups,
             "> : ", tensor_type(DType::S64, {std::ssize(groups), size}));
}

std::string kernel_attributes(const Node& node) {
  const auto& [name, settings, in_place] = node.as<attr::Kernel>();
  return str(
      "call_target_name = \"", name, "\", api_version = 4 : i32",
      ", backend_config = {attributes = ", array({settings.begin(), settings.end()}), '}',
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

}  // namespace

std::string tensor_type(DType dtype, const Dims& shape) {
  return str("tensor<", join(shape, "x"), shape.empty() ? "" : "x", info(dtype).mlir_name, ">");
}

std::string_view name_of(const Node& node) {
  constexpr std::array kCollectives = {"stablehlo.all_reduce", "stablehlo.all_gather",
                                       "stablehlo.reduce_scatter", "stablehlo.all_to_all",
                                       "stablehlo.collective_permute"};
  return node.op == Op::Collective
             ? kCollectives.at(static_cast<size_t>(node.as<Collective>().kind))
             : info(node.op).mlir_name;
}

std::string attributes_of(const Node& node) {
  if (is_comparison(node.op)) return comparison_attribute(node.op, node.operands[0].dtype());
  switch (node.op) {
    case Op::Constant:
      return constant_attribute(node);
    case Op::Iota:
      return "iota_dimension = 0 : i64";
    case Op::Transpose:
      return str("permutation = ", array(node.as<attr::Transpose>().permutation));
    case Op::Broadcast:
      return str("broadcast_dimensions = ", array(node.as<attr::Broadcast>().axes));
    case Op::Slice:
      return slice_attributes(node);
    case Op::DynamicSlice:
      return str("slice_sizes = ", array(node.shape));
    case Op::Concat:
      return str("dimension = ", node.as<attr::Concat>().axis, " : i64");
    case Op::Reverse:
      return str("dimensions = ", array(node.as<attr::Reverse>().axes));
    case Op::Reduce:
      return str("dimensions = ", array(node.as<attr::Reduce>().axes));
    case Op::Scan:
    case Op::Pool:
    case Op::ArgPool:
      return pool_attributes(node);
    case Op::Convolve:
      return convolution_attributes(node);
    case Op::Fft:
      return fft_attributes(node);
    case Op::Sort:
      return str("dimension = ", node.as<attr::Sort>().axis, " : i64, is_stable = true");
    case Op::Matmul:
      return matmul_attributes(node);
    case Op::Gather: {
      const Dims& axes = node.as<attr::Gather>().axes;
      const int64_t index_rank = node.operands[1].rank() - 1;
      Dims sizes = node.operands[0].shape();
      for (const int64_t axis : axes) sizes[axis] = 1;
      return str("dimension_numbers = #stablehlo.gather<offset_dims = ",
                 window_axes(node.shape.size(), axes, index_rank),
                 ", collapsed_slice_dims = ", axes, ", start_index_map = ", axes,
                 ", index_vector_dim = ", index_rank, ">, slice_sizes = ", array(sizes));
    }
    case Op::Scatter: {
      const Dims& axes = node.as<attr::Scatter>().axes;
      const int64_t index_rank = node.operands[1].rank() - 1;
      return str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
                 window_axes(node.operands[2].rank(), axes, index_rank),
                 ", inserted_window_dims = ", axes, ", scatter_dims_to_operand_dims = ", axes,
                 ", index_vector_dim = ", index_rank, ">");
    }
    case Op::RaggedMatmul:
      return ragged_matmul_attributes(node);
    case Op::Collective:
      return collective_attributes(node.as<Collective>());
    case Op::Call:
      return str("callee = @", Foreign::symbol(node.as<attr::Call>().function->id));
    case Op::Kernel:
      return kernel_attributes(node);
    default:
      return "";
  }
}

}  // namespace tpu::lower
