#include <cmath>

#include "ir/build/math.h"
#include "ir/results.h"

namespace tpu::ir {
namespace {

void require_axis(Op op, const Value& x, int64_t axis) {
  TPU_REQUIRE(axis >= 0 && axis < x.rank(), info(op).name, " has no axis ", axis, " in ",
              x.shape());
}

Dims last_axes_swapped(int64_t rank) {
  Dims permutation = all_axes(rank);
  std::swap(permutation[rank - 2], permutation[rank - 1]);
  return permutation;
}

bool is_transposed_matrix(const Value& x) {
  return x->op == Op::Transpose &&
         x->as<attr::Transpose>().permutation == last_axes_swapped(x.rank());
}

void require_indices(Op op, const Value& x, const Dims& axes, const Values& indices) {
  TPU_REQUIRE(!axes.empty() && axes.size() == indices.size() && std::ranges::is_sorted(axes),
              info(op).name, " cannot index axes ", axes, " with ", indices.size(), " indices");
  for (const int64_t axis : axes) require_axis(op, x, axis);
  for (const Value& index : indices) {
    require_kind(index.dtype(), kSigned);
    TPU_REQUIRE(index.shape() == indices[0].shape(), info(op).name,
                " expected indices of one shape, but got ", indices[0].shape(), " and ",
                index.shape());
  }
}

}  // namespace

Value identity_of(Op combiner, DType dtype) {
  require_kind(dtype, info(combiner).accepts);
  if (combiner == Op::Max || combiner == Op::LogAddExp) return lowest(dtype);
  if (combiner == Op::Min) return highest(dtype);
  return constant(combiner == Op::Mul ? 1 : 0, dtype);
}

Value combine(Op combiner, const Value& a, const Value& b) {
  if (combiner == Op::Select) return b;
  if (combiner != Op::LogAddExp) return binary(combiner, a, b);
  const Value ordered = real_part(a) < real_part(b);
  const Value high = where(ordered, b, a), low = where(ordered, a, b);
  const Value both_infinite = (real_part(a) == real_part(b)) & isinf(real_part(a));
  return where(both_infinite | (real_part(low) == lowest(real_dtype(a.dtype()))), high,
               high + log1p(exp(low - high)));
}

Value reduce(Op combiner, const Value& x, const Dims& axes) {
  require_kind(x.dtype(), info(combiner).accepts);
  if (axes.empty()) return x;
  for (const int64_t axis : axes) require_axis(Op::Reduce, x, axis);
  Dims shape = remove_axes(x.shape(), axes);
  if (x.numel() == 0) return broadcast_to(identity_of(combiner, x.dtype()), shape);
  attr::Reduce attributes{combiner, axes};
  std::ranges::sort(attributes.axes);
  return make(Op::Reduce, x.dtype(), std::move(shape), {x}, std::move(attributes));
}

Value scan(Op combiner, const Value& x, int64_t axis) {
  require_kind(x.dtype(), info(combiner).accepts);
  require_axis(Op::Scan, x, axis);
  if (x.numel() == 0) return x;
  return make(Op::Scan, x.dtype(), x.shape(), {x}, attr::Scan{combiner, axis});
}

Sorted sort(const Value& x, int64_t axis, bool descending) {
  require_kind(x.dtype(), info(Op::Sort).accepts);
  require_axis(Op::Sort, x, axis);
  const Value positions = iota(x.shape(), axis, index_dtype(x.size(axis)));
  const Values sorted = make_several(Op::Sort, {x, positions}, attr::Sort{axis, descending});
  return {sorted[0], sorted[1]};
}

Value sorts_last(DType dtype, bool descending) {
  if (descending) return lowest(dtype);
  return is(dtype, kFloat) ? constant(NAN, dtype) : highest(dtype);
}

Value swap_last_axes(const Value& x) { return transpose(x, last_axes_swapped(x.rank())); }

Value matmul(const Value& a, const Value& b, Precision precision) {
  TPU_REQUIRE(a.dtype() == b.dtype(), "expected matrices of the same dtype, but got ",
              info(a.dtype()).name, " and ", info(b.dtype()).name);
  const int64_t batch = a.rank() - 2;
  TPU_REQUIRE(batch >= 0 && a.rank() == b.rank() && a.size(-1) == b.size(-2) &&
                  a.shape().slice(0, batch) == b.shape().slice(0, batch),
              "shapes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  Dims shape = a.shape();
  shape.back() = b.size(-1);
  if (a.size(-1) == 0) return zeros(shape, wide(a.dtype()));
  require_kind(a.dtype(), info(Op::Matmul).accepts);
  // A transposed operand, such as the weight of a linear layer, is read where it lies.
  const bool transpose_a = is_transposed_matrix(a);
  const bool transpose_b = is_transposed_matrix(b);
  if (width(real_dtype(a.dtype())) < 4) precision = Precision::Default;
  return make(Op::Matmul, wide(a.dtype()), std::move(shape),
              {transpose_a ? a->operands[0] : a, transpose_b ? b->operands[0] : b},
              attr::Matmul{transpose_a, transpose_b, precision});
}

Value ragged_matmul(const Value& a, const Value& b, const Value& sizes, Precision precision) {
  require_kind(a.dtype(), info(Op::RaggedMatmul).accepts);
  TPU_REQUIRE(a.dtype() == b.dtype(), "expected matrices of the same dtype, but got ",
              info(a.dtype()).name, " and ", info(b.dtype()).name);
  const bool by_rows = b.rank() == 3;
  TPU_REQUIRE(a.rank() == 2 && sizes.rank() == 1 &&
                  (by_rows ? b.size(0) == sizes.size(0) && b.size(1) == a.size(1)
                           : b.rank() == 2 && b.size(0) == a.size(0)),
              "shapes ", a.shape(), " and ", b.shape(), " cannot be multiplied in ", sizes.shape(),
              " groups");
  const Dims shape =
      by_rows ? Dims{a.size(0), b.size(2)} : Dims{sizes.size(0), a.size(1), b.size(1)};
  if (a.numel() == 0 || b.numel() == 0 || sizes.numel() == 0) return zeros(shape, a.dtype());
  const bool transposed = by_rows && is_transposed_matrix(b);
  if (width(a.dtype()) < 4) precision = Precision::Default;
  const Value counts = convert(sizes, DType::S32);
  const Value result =
      make(Op::RaggedMatmul, a.dtype(), shape, {a, transposed ? b->operands[0] : b, counts},
           attr::Matmul{false, transposed, precision});
  return by_rows ? where(iota(shape, 0, DType::S32) < sum(counts), result, 0) : result;
}

Values call(std::shared_ptr<const Foreign> function, const Values& arguments,
            const std::vector<Type>& results, std::vector<Dims> own_shapes) {
  return make_several(Op::Call, arguments,
                      attr::Call{std::move(function), results, std::move(own_shapes)});
}

Value exchange(const Collective& collective, const Value& x) {
  using enum Collective::Kind;
  Dims shape = x.shape();
  const bool splits = collective.kind == ReduceScatter || collective.kind == AllToAll;
  TPU_REQUIRE(x.rank() > 0 && (!splits || shape[0] % collective.size == 0), "a tensor of sizes ",
              shape, " cannot be divided among ", collective.size, " ranks");
  if (collective.kind == AllGather) shape[0] *= collective.size;
  if (collective.kind == ReduceScatter) shape[0] /= collective.size;
  return make(Op::Collective, x.dtype(), std::move(shape), {x}, collective);
}

int64_t index_position(const Dims& axes) {
  return axes.back() - axes[0] + 1 == axes.size() ? axes[0] : 0;
}

Dims gathered_shape(const Dims& shape, const Dims& axes, const Dims& index_shape) {
  Dims result = remove_axes(shape, axes);
  int64_t position = index_position(axes);
  for (const int64_t size : index_shape) result.insert(position++, size);
  return result;
}

Value gather(const Value& x, const Dims& axes, const Values& indices) {
  require_indices(Op::Gather, x, axes, indices);
  Dims shape = gathered_shape(x.shape(), axes, indices[0].shape());
  if (x.numel() == 0 || product(shape) == 0) return zeros(shape, x.dtype());
  Values operands{x};
  operands.append(indices);
  return make(Op::Gather, x.dtype(), std::move(shape), std::move(operands), attr::Gather{axes});
}

Value scatter(Op combiner, const Value& x, const Dims& axes, const Values& indices,
              const Value& updates) {
  require_kind(x.dtype(), info(combiner).accepts);
  require_indices(Op::Scatter, x, axes, indices);
  TPU_REQUIRE(updates.dtype() == x.dtype(), "cannot scatter ", info(updates.dtype()).name, " into ",
              info(x.dtype()).name);
  const Dims shape = gathered_shape(x.shape(), axes, indices[0].shape());
  Values operands{x, broadcast_to(updates, shape)};
  if (x.numel() == 0 || product(shape) == 0) return x;
  operands.append(indices);
  return make(Op::Scatter, x.dtype(), x.shape(), std::move(operands),
              attr::Scatter{combiner, axes});
}

Value fft(const Value& x, Transform transform, int64_t length) {
  require_kind(x.dtype(), transform == Transform::RealForward ? kFloat : kComplex);
  const int64_t half = length / 2 + 1;
  TPU_REQUIRE(x.rank() > 0 && length > 0 && width(x.dtype()) >= 4 &&
                  x.size(-1) == (transform == Transform::RealInverse ? half : length),
              "cannot take a Fourier transform of length ", length, " of ", info(x.dtype()).name,
              x.shape());
  Dims shape = x.shape();
  shape.back() = transform == Transform::RealForward ? half : length;
  const DType dtype =
      transform == Transform::RealInverse ? real_dtype(x.dtype()) : complex_dtype(x.dtype());
  if (x.numel() == 0) return zeros(shape, dtype);
  return make(Op::Fft, dtype, std::move(shape), {x}, attr::Fft{transform});
}

Value after(const Value& x, const Value& anchor) {
  return make(Op::After, x.dtype(), x.shape(), {x, anchor});
}

}  // namespace tpu::ir
