#include "ops/common.h"

#include <ATen/Context.h>

namespace tpu::ops {

Dims axes_of(V x, at::OptionalIntArrayRef dims) {
  if (!dims || dims->empty()) return all_axes(x.rank());
  Dims axes;
  for (const int64_t dim : *dims) {
    const int64_t axis = axis_of(x, dim);
    TORCH_CHECK(!axes.contains(axis), "dim ", axis, " appears multiple times in the list of dims");
    axes.push_back(axis);
  }
  std::ranges::sort(axes);
  return x.rank() == 0 ? Dims() : axes;
}

Dims kept_shape(V x, const Dims& axes) {
  Dims shape = x.shape();
  for (const int64_t axis : axes) shape[axis] = 1;
  return shape;
}

Value arg_extreme(Op combiner, V x, int64_t axis) {
  const Value positions = iota(x.shape(), axis, index_dtype(x.size(axis)));
  const Value best = unreduce(reduce(combiner, x, {axis}), x, {axis});
  const Value found = is(x.dtype(), kFloat) ? (x == best) | isnan(x) : x == best;
  return amin(where(found, positions, highest(positions.dtype())), {axis});
}

Value checked_index(V index, int64_t size, Negative negative) {
  TORCH_CHECK_INDEX(size > 0 || index.numel() == 0, current_origin(),
                    ": index is out of bounds for dimension with size 0");
  const Value given = width(index.dtype()) < 4 ? convert(index, DType::S32) : index;
  const Value limit = integer_scalar(size, given.dtype());
  const Value position =
      negative == Negative::FromEnd ? where(given < 0, given + limit, given) : given;
  return check(convert(position, index_dtype(size)), (position < 0) | (position >= limit),
               Violation::IndexOutOfRange);
}

Values coordinates_along(V x, int64_t axis, V index) {
  Values coordinates;
  for (int64_t other = 0; other < x.rank(); ++other) {
    coordinates.push_back(other == axis ? index
                                        : iota(index.shape(), other, index_dtype(x.size(other))));
  }
  return coordinates;
}

Precision matmul_precision() {
  // Both of PyTorch's interfaces for this setting keep the per-backend values up to date.
  const at::Context& context = at::globalContext();
  const auto of = [&](at::Float32Backend backend) {
    return context.float32Precision(backend, at::Float32Op::MATMUL);
  };
  if (of(at::Float32Backend::MKLDNN) == at::Float32Precision::BF16) return Precision::Default;
  return of(at::Float32Backend::CUDA) == at::Float32Precision::TF32 ? Precision::High
                                                                    : Precision::Highest;
}

}  // namespace tpu::ops
