#include "torch/ops/common.h"

#include <ATen/ops/tensor.h>

#include <ATen/Dispatch.h>
#include <ATen/MemoryOverlap.h>

#include <bit>
#include <cmath>

namespace tpu::ops {

Value merge_last(V x, int64_t count) {
  Dims shape = x.shape().slice(0, x.rank() - count);
  shape.push_back(product(x.shape().slice(x.rank() - count, x.rank())));
  return reshape(x, shape);
}

Dims with_last(const Dims& shape, const Dims& sizes) {
  TORCH_CHECK(shape.size() >= sizes.size(), current_origin(), " expected at least ", sizes.size(),
              " dimensions, but got sizes ", to_sizes(shape));
  Dims result = shape.slice(0, shape.size() - sizes.size());
  result.append(sizes);
  return result;
}

int64_t nth(IntArrayRef items, int64_t axis) {
  TORCH_CHECK(items.size() == 1 || axis < std::ssize(items), current_origin(),
              " expected one number, or one for each dimension, but got ", items);
  return items[items.size() == 1 ? 0 : axis];
}

double epsilon(DType dtype) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      c10::kHalf, c10::kBFloat16, to_scalar_type(real_dtype(dtype)), "epsilon",
      [] { return double{std::numeric_limits<scalar_t>::epsilon()}; });
}

double largest(DType dtype) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      c10::kHalf, c10::kBFloat16, to_scalar_type(real_dtype(dtype)), "largest",
      [] { return double{std::numeric_limits<scalar_t>::max()}; });
}

Value signbit(V x) {
  return (is(x.dtype(), kFloat) ? bitcast(convert(x, DType::F32), DType::S32) : x) < 0;
}

Dims axes_of(V x, at::OptionalIntArrayRef dims) {
  if (!dims || dims->empty()) return all_axes(x.rank());
  TORCH_CHECK(x.rank() <= 64, "only tensors with up to 64 dims are supported");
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
  const Value index = positions(x, axis);
  const Value best = unreduce(reduce(combiner, x, {axis}), x, {axis});
  const Value found = is(x.dtype(), kFloat) ? (x == best) | isnan(x) : x == best;
  return amin(where(found, index, highest(index.dtype())), {axis});
}

Value checked_index(V index, int64_t size, Negative negative) {
  TORCH_CHECK_INDEX(size > 0 || index.numel() == 0, current_origin(),
                    ": index is out of bounds for dimension with size 0");
  const Value given = width(index.dtype()) < 4 ? convert(index, DType::S32) : index;
  const Value limit = integer_scalar(size, given.dtype());
  const Value position =
      negative == Negative::FromEnd ? where(given < 0, given + limit, given) : given;
  check((position < 0) | (position >= limit), {Violation::IndexOutOfRange});
  return convert(position, index_dtype(size));
}

Value checked_probabilities(V p) {
  check(~((p >= 0) & (p <= 1)), {Violation::BadProbabilities});
  return floating(p);
}

Values coordinates_along(V x, int64_t axis, V index) {
  Values coordinates;
  for (int64_t other = 0; other < x.rank(); ++other) {
    coordinates.push_back(other == axis ? index
                                        : iota(index.shape(), other, index_dtype(x.size(other))));
  }
  return coordinates;
}

Value take_along(V x, int64_t axis, V index) {
  return gather(x, all_axes(x.rank()), coordinates_along(x, axis, index));
}

Value search_sorted(V sorted, V values, bool right) {
  const int64_t size = sorted.size(-1);
  const Value none = zeros(values.shape(), index_dtype(size));
  const auto bisect = [&](V /*turn*/, const Values& state) {
    const Value low = state[0], high = state[1], middle = (low + high) / 2;
    const Value probe = sorted.rank() == 1 ? gather(sorted, {0}, {middle})
                                           : take_along(sorted, sorted.rank() - 1, middle);
    // NaN goes last.
    const Value after = (low < high) & ~(right ? probe > values : probe >= values);
    return Values{where(after, middle + 1, low), where(after, high, middle)};
  };
  return for_loop(std::bit_width(static_cast<uint64_t>(size)), {none, none + size_like(none, size)},
                  bisect)[0];
}

Value vector_norm(V x, double order, const Dims& axes) {
  const Value size = abs(x);
  if (order == 0) return sum(convert(size != 0, size.dtype()), axes);
  const bool is_alone = std::ranges::all_of(axes, [&](int64_t axis) { return x.size(axis) == 1; });
  if (order == 1 || is_alone) return sum(size, axes);
  if (order == 2) return sqrt(sum(abs_squared(x), axes));
  if (std::isinf(order)) return order > 0 ? amax(size, axes) : amin(size, axes);
  return pow(sum(pow(size, like(size, order)), axes), like(size, 1 / order));
}

Value linspace(V start, V end, int64_t steps) {
  const Value i = positions(steps), last = size_like(i, steps - 1);
  const auto of = [&](V count) { return convert(count, start.dtype()); };
  const Value step = (end - start) / of(maximum(last, 1));
  return where((i < (last + 1) / 2) | (last == 0), start + step * of(i), end - step * of(last - i));
}

void require_index_dtype(V index) {
  TORCH_CHECK(index.dtype() == DType::S64 || index.dtype() == DType::S32, current_origin(),
              "(): Expected dtype int32 or int64 for index, but got ", info(index.dtype()).name);
}

int64_t read_back(const Call& call, V number) {
  return to_tensor(number, call.device()).item<int64_t>();
}

void check_overlap(const Call& call, at::TensorList inputs) {
  if (call.form() != Call::Form::InPlace) return;
  if (at::has_internal_overlap(call.output()) == at::MemOverlap::Yes) {
    TORCH_WARN("Use of ", current_origin() + std::strlen("aten::"),
               " on expanded tensors is deprecated, since several elements share one place. Clone "
               "the tensor first");
  }
  for (const Tensor& input : inputs) at::assert_no_overlap(call.output(), input);
}

Value upload(const Call& call, IntArrayRef numbers) {
  return read(at::tensor(numbers, c10::kInt).to(c10::Device(c10::kPrivateUse1, call.device())));
}

}  // namespace tpu::ops
