#include "platform/cpu/kernel_calls.h"

#include "ir/build/builder.h"
#include "ir/build/math.h"
#include "ir/build/packed_matmul.h"
#include "ir/build/paged_attention.h"
#include "ir/results.h"

namespace tpu::platform {
namespace {

using namespace ir;

bool kernels_read(const Value& x) { return x.dtype() == DType::BF16 || x.dtype() == DType::F32; }

Value matrix_product(const Node& node, const Values& operands) {
  // Below this, XLA's inlined loops are as quick as a call.
  constexpr int64_t kLeastWork = 1 << 14;
  const auto& [transposed_a, transposed_b, precision] = node.as<attr::Matmul>();
  const int64_t depth = operands[0].size(transposed_a ? -2 : -1);
  if (!kernels_read(operands[0]) || depth == 1 || product(node.shape) * depth < kLeastWork)
    return {};
  return call_kernel(CpuKernel::Matmul, node.dtype, node.shape, operands,
                     {transposed_a, transposed_b});
}

Value ragged_product(const Node& node, const Values& operands) {
  if (!kernels_read(operands[0])) return {};
  return convert(call_kernel(CpuKernel::RaggedMatmul, DType::F32, node.shape, operands,
                             {node.as<attr::Matmul>().transposed_b}),
                 node.dtype);
}

bool is_one_of(const Value& x, std::initializer_list<DType> dtypes) {
  return std::ranges::count(dtypes, x.dtype()) > 0;
}

Value paged_attention(const Node& node, Values operands) {
  using enum DType;
  const PagedAttention in = PagedAttention::of(node, operands);
  if (wide(node.dtype) != F32 || !is_one_of(in.pages, {F32, BF16, F16, F8E4M3FN, F8E5M2}))
    return {};
  operands[0] = widen(in.query);
  const Dims settings{in.window, static_cast<int64_t>(in.pages.dtype()), in.soft_cap ? 1 : 0};
  return convert(call_kernel(CpuKernel::AttendToPages, F32, node.shape, operands, settings),
                 node.dtype);
}

Value packed_product(const Node& node, const Values& operands) {
  using enum DType;
  const auto& [x, w, sizes, precision] = PackedMatmul::of(node, operands);
  const Value& offsets = w.offsets ? w.offsets : w.scales;
  // The kernel takes the codes a word at a time.
  const int64_t word = 32 / w.bits;
  if (w.depth() % word != 0 || (w.group % word != 0 && w.group < w.depth()) ||
      !is_one_of(w.codes, {U8, S8, F8E4M3FN, F8E5M2}) || !is_one_of(x, {F32, BF16, F16}) ||
      !is_one_of(w.scales, {F32, BF16, F16, F8E8M0, F8E4M3FN}) ||
      !is_one_of(offsets, {F32, BF16, F16, F8E8M0, F8E4M3FN})) {
    return {};
  }
  Dims settings;
  for (const Value& each : {x, w.codes, w.scales, offsets})
    settings.push_back(static_cast<int64_t>(each.dtype()));
  settings.append({w.bits, w.group, w.block_rows, w.high_first, w.offsets ? 1 : 0, sizes ? 1 : 0,
                   w.code_book.empty() ? 0 : 1});
  for (const int64_t bits : node.as<attr::PackedMatmul>().code_book) settings.push_back(bits);
  return call_kernel(CpuKernel::PackedMatmul, F32, node.shape, operands, settings);
}

// Unsigned numbers in the order of ir::sort.
Value sort_keys(Value x) {
  if (is(x.dtype(), kFloat)) {
    x = widen(x);
    const DType bits = signed_dtype(width(x.dtype()));
    const Value size = bitcast(abs(x), bits);
    x = where(isnan(x), highest(bits), where(bitcast(x, bits) < 0, -size, size));
  }
  if (!is(x.dtype(), kSigned)) return convert(x, DType::U64);
  // Counting from the least number leaves the upper bytes of narrower dtypes zero.
  return bitcast(convert(x, DType::S64) - convert(lowest(x.dtype()), DType::S64), DType::U64);
}

bool counts_along(const Value& x, int64_t axis) {
  if (x->op != Op::Broadcast) return x->op == Op::Iota && x.dtype() == DType::S32;
  return x->as<attr::Broadcast>().axes == Dims{axis} && counts_along(x->operands[0], 0);
}

// XLA calls a function for each comparison.
Value sorted(const Node& node, const Values& operands) {
  const auto& [axis, descending] = node.as<attr::Sort>();
  const Value& x = operands[0];
  const int64_t last = x.rank() - 1, count = x.numel();
  if (count == 0 || index_dtype(count) != DType::S32) return {};
  const Dims rows{count / x.size(axis), x.size(axis)};
  const Value keys = sort_keys(reshape(move_axis(x, axis, last), rows));
  const Value order = call_kernel(CpuKernel::Sort, DType::S32, rows, {descending ? ~keys : keys});
  Values results;
  for (const Value& operand : operands) {
    const Value moved = move_axis(operand, axis, last);
    const Value taken = counts_along(operand, axis) ? order
                                                    : gather(reshape(moved, rows), {0, 1},
                                                             {iota(rows, 0, DType::S32), order});
    results.push_back(move_axis(reshape(taken, moved.shape()), last, axis));
  }
  return tuple(results);
}

// XLA's tree of windows passes over the elements several times.
Value long_scan(const Node& node, const Value& x) {
  using enum DType;
  constexpr int64_t kLeastElements = 1 << 10, kLeastLength = 16;
  const auto& [combiner, axis] = node.as<attr::Scan>();
  if (x.numel() < kLeastElements || x.size(axis) < kLeastLength || combiner == Op::Xor ||
      !is_one_of(x, {F32, F64, S32, S64})) {
    return {};
  }
  const Dims shape{product(node.shape.slice(0, axis)), x.size(axis),
                   product(node.shape.slice(axis + 1, x.rank()))};
  return reshape(call_kernel(CpuKernel::Scan, node.dtype, shape, {reshape(x, shape)},
                             {static_cast<int64_t>(node.dtype), static_cast<int64_t>(combiner)}),
                 node.shape);
}

// XLA reduces a long axis by a tree of windows, one element at a time, and stores the operand for
// that. The kernel takes the last of the axes that are neighbours.
Value long_reduction(const Node& node, const Value& x) {
  constexpr int64_t kLongestFused = 32;
  const auto& [combiner, axes] = node.as<attr::Reduce>();
  int64_t count = axes.size() - 1;
  while (count > 0 && axes[count - 1] + 1 == axes[count]) --count;
  const Dims taken = axes.slice(count, axes.size()), sizes = select_axes(x.shape(), taken);
  const bool is_extreme = combiner == Op::Max || combiner == Op::Min;
  const bool is_known = x.dtype() == DType::F32 ? is_extreme || combiner == Op::Add
                                                : is_extreme && x.dtype() == DType::S32;
  // XLA reduces these without making them.
  const Op source = (x->op == Op::Reshape ? x->operands[0] : x)->op;
  if (!is_known || std::ranges::max(sizes) <= kLongestFused || source == Op::Broadcast ||
      source == Op::Transpose || x.numel() == 0) {
    return {};
  }
  const int64_t outer = product(x.shape().slice(0, taken[0])), length = product(sizes);
  const Value reduced =
      call_kernel(CpuKernel::Reduce, x.dtype(), remove_axes(x.shape(), taken),
                  {reshape(x, {outer, length, x.numel() / outer / length})},
                  {static_cast<int64_t>(x.dtype()), static_cast<int64_t>(combiner)});
  return reduce(combiner, reduced, axes.slice(0, count));
}

// XLA updates a narrow float by widening all of it, which for a cache of keys is most of a step.
Value narrow_update(const Node& node, const Values& operands) {
  const bool small_part = 2 * operands[1].numel() <= operands[0].numel();
  if (wide(node.dtype) == node.dtype || !small_part || operands[2].dtype() != DType::S32) return {};
  return call_kernel(CpuKernel::UpdateInPlace, node.dtype, node.shape, operands);
}

// The same holds for a scatter. The axes up to the last that is indexed become one.
Value narrow_scatter(const Node& node, const Values& operands) {
  const auto& [combiner, axes] = node.as<attr::Scatter>();
  const Value &x = operands[0], &updates = operands[1];
  if (wide(node.dtype) == node.dtype || combiner != Op::Select) return {};
  const Dims outer = node.shape.slice(0, axes.back() + 1), strides = row_major_strides(outer);
  const Dims shape = gathered_shape(outer, axes, operands[2].shape());
  Dims indexed = all_axes(operands[2].rank());
  for (int64_t& axis : indexed) axis += index_position(axes);
  const Dims places = remove_axes(all_axes(shape.size()), indexed);
  Value row = constant(0, DType::S64), inside = constant(1, DType::Bool);
  for (int64_t axis = 0, given = 2, place = 0; axis < outer.size(); ++axis) {
    const Value index = axes.contains(axis)
                            ? broadcast(convert(operands[given++], DType::S64), shape, indexed)
                            : iota(shape, places[place++], DType::S64);
    inside = inside & (index >= 0) & (index < integer_constant(outer[axis], DType::S64));
    row = row + index * integer_constant(strides[axis], DType::S64);
  }
  return call_kernel(CpuKernel::ScatterInPlace, node.dtype, node.shape,
                     {x, updates, where(inside, row, -1)}, {width(node.dtype)});
}

// XLA runs independent kernels in any order, so each takes the result of the one before.
Value carried_collective(const Node& node, const Value& x, const Value& previous) {
  const auto& collective = node.as<Collective>();
  return call_kernel(CpuKernel::Collective, node.dtype, node.shape, {x, previous ? previous : x},
                     {static_cast<int64_t>(node.dtype), static_cast<int64_t>(collective.kind),
                      static_cast<int64_t>(collective.combiner), collective.group});
}

}  // namespace

Value call_kernel(CpuKernel kernel, DType dtype, const Dims& shape, Values operands,
                  Dims settings) {
  settings.insert(0, static_cast<int64_t>(kernel));
  return make(Op::Kernel, dtype, shape, std::move(operands),
              attr::Kernel{.name = kCpuKernelNames.at(static_cast<size_t>(kernel)),
                           .settings = {settings.begin(), settings.end()},
                           .in_place = kernel == CpuKernel::UpdateInPlace ||
                                       kernel == CpuKernel::ScatterInPlace});
}

Value call_lapack(const Node& node, const Values& operands) {
  const auto& form = node.as<attr::Linalg>();
  if (form.kind == attr::Linalg::Kind::Lu && !form.pivoting) return {};
  const DType dtype = operands[0].dtype();
  const std::vector<Type> types = result_types(node);
  int64_t total = 0;
  for (const Type& type : types) total += product(type.shape);
  const Value all = call_kernel(
      CpuKernel::Lapack, dtype, {total}, operands,
      {static_cast<int64_t>(dtype), static_cast<int64_t>(form.kind), form.upper, form.unit_diagonal,
       form.adjoint, form.pivoting, form.has_vectors, form.is_full});
  Values results;
  for (int64_t start = 0; const Type& type : types) {
    const int64_t count = product(type.shape);
    results.push_back(convert(reshape(narrow(all, 0, start, count), type.shape), type.dtype));
    start += count;
  }
  return tuple(results);
}

Graph use_cpu_kernels(const Graph& graph) {
  Value latest_collective;
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    if (node.op == Op::Matmul) return matrix_product(node, operands);
    if (node.op == Op::PagedAttention) return paged_attention(node, operands);
    if (node.op == Op::PackedMatmul) return packed_product(node, operands);
    if (node.op == Op::Scatter) return narrow_scatter(node, operands);
    if (node.op == Op::Scan) return long_scan(node, operands[0]);
    if (node.op == Op::Reduce) return long_reduction(node, operands[0]);
    if (node.op == Op::Sort) return sorted(node, operands);
    if (node.op == Op::RaggedMatmul) return ragged_product(node, operands);
    // Between the devices of one process, XLA's own collectives work.
    if (node.op == Op::Collective && node.as<Collective>().group != 0)
      return latest_collective = carried_collective(node, operands[0], latest_collective);
    return node.op == Op::DynamicUpdate ? narrow_update(node, operands) : Value();
  });
}

}  // namespace tpu::platform
