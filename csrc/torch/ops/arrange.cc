// Ops that make tensors from numbers, and that move elements without changing them.
#include <ATen/core/ATen_fwd.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/ops/cat_meta.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tril_meta.h>
#include <ATen/ops/triu_meta.h>

#include "ir/build/matrix.h"
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

// A destination that has room for exactly these keeps its shape.
Value fill_output(Call& call, V values) {
  const Tensor& out = call.output();
  call.define_output(0,
                     out.numel() == values.numel() ? out.sizes().vec() : to_sizes(values.shape()),
                     {}, out.scalar_type());
  return values;
}

Value progression(Call& call, const Scalar& start, const Scalar& step, int64_t size) {
  require_kind(call.dtype(), kInteger | kFloat);
  const DType dtype = wide(call.dtype());
  return fill_output(call, to_value(start, dtype) + iota({size}, 0, dtype) * to_value(step, dtype));
}

Value arange(Call& call, const Scalar& start, const Scalar& end, const Scalar& step) {
  const int64_t size = call.dtype() == DType::S64
                           ? at::native::compute_arange_size<int64_t>(start, end, step)
                           : at::native::compute_arange_size<double>(start, end, step);
  if (const Tensor& out = call.output(); out.numel() > 0 && out.numel() != size) {
    TORCH_WARN("arange gives ", size, " elements, where out has ", out.numel(),
               ". The out tensor will be resized");
    out.resize_({size});
  }
  return progression(call, start, step, size);
}

Value range(Call& call, const Scalar& start, const Scalar& end, const Scalar& step) {
  at::native::arange_check_bounds(start, end, step);
  const auto size = static_cast<int64_t>((end.toDouble() - start.toDouble()) / step.toDouble()) + 1;
  return progression(call, start, step, size);
}

// Integers are computed in the widest dtype, and truncated.
Value spaced(const Call& call, const Scalar& start, const Scalar& end, int64_t steps) {
  TORCH_CHECK(steps >= 0, "number of steps must be non-negative");
  const DType dtype = is(call.dtype(), kInexact) ? wide(call.dtype()) : DType::F64;
  // As in PyTorch, two ends are numbers of the result's dtype.
  const auto rounded = [&](const Scalar& x) {
    return convert(to_value(x, steps > 1 ? call.dtype() : dtype), dtype);
  };
  return linspace(rounded(start), rounded(end), steps);
}

// The rows and then the columns of a triangle's elements.
template <bool kUpper>
Value triangle_indices(int64_t rows, int64_t columns, int64_t offset,
                       std::optional<c10::ScalarType> type) {
  TORCH_CHECK(rows >= 0 && columns >= 0, "row and col must be non-negative, got ", rows, " and ",
              columns);
  const int64_t shift = std::clamp(offset, -rows - 1, columns) + (kUpper ? 0 : 1);
  int64_t total = 0;
  for (int64_t row = 0; row < rows; ++row) total += std::clamp<int64_t>(row + shift, 0, columns);
  if (kUpper) total = rows * columns - total;
  const Value row = iota({rows}, 0, index_dtype(rows * columns)), width = size_like(row, columns);
  const Value edge = clamp(row + size_like(row, shift), constant(0, row.dtype()), width);
  const Value ends = scan(Op::Add, kUpper ? width - edge : edge, 0),
              item = iota({1, total}, 1, row.dtype());
  const Value owner = convert(search_sorted(ends, item, true), row.dtype());
  const Value column = item + gather((kUpper ? width : edge) - ends, {0}, {owner});
  return convert(concat({owner, column}, 0), to_dtype(type.value_or(c10::kLong)));
}

Value eye(Call& call, int64_t rows, int64_t columns) {
  TORCH_CHECK(rows >= 0 && columns >= 0, "eye: sizes must be greater or equal to 0, got ", rows,
              " and ", columns);
  return matrix::identity({rows, columns}, call.dtype());
}

Value cat(Call& call, at::TensorList tensors, int64_t dim) {
  Values parts;
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() > 0) parts.push_back(read(tensor, call.dtype()));
  }
  return concat(parts, axis_of(parts[0], dim));
}

Value repeat(V x, IntArrayRef repeats) {
  const int64_t added = std::ssize(repeats) - x.rank();
  TORCH_CHECK(
      added >= 0,
      "Number of dimensions of repeat dims can not be smaller than number of dimensions of tensor");
  Dims tiled, axes, merged;
  for (int64_t axis = 0; axis < std::ssize(repeats); ++axis) {
    TORCH_CHECK(repeats[axis] >= 0, "Repeats cannot be negative, found ", repeats[axis],
                " at index ", axis);
    const int64_t size = axis < added ? 1 : x.size(axis - added);
    tiled.append({repeats[axis], size});
    if (axis >= added) axes.push_back(2 * axis + 1);
    merged.push_back(repeats[axis] * size);
  }
  return reshape(broadcast(x, tiled, axes), merged);
}

Value roll(V self, IntArrayRef shifts, IntArrayRef dims) {
  TORCH_CHECK(!shifts.empty(), "roll: `shifts` required");
  TORCH_CHECK(shifts.size() == std::max<size_t>(dims.size(), 1),
              "shifts and dimensions must align. shifts: ", shifts.size(), ", dims:", dims.size());
  if (self.numel() == 0) return self;
  Value x = dims.empty() ? flatten(self) : self;
  for (size_t i = 0; i < shifts.size(); ++i) {
    const int64_t axis =
        dims.empty() ? 0 : c10::maybe_wrap_dim(dims[i], x.rank(), /*wrap_scalar=*/false);
    const int64_t size = x.size(axis);
    x = narrow(concat({x, x}, axis), axis, (size - shifts[i] % size) % size, size);
  }
  return reshape(x, self.shape());
}

// How far above the main diagonal each element lies, less `diagonal`.
Value above(V x, int64_t diagonal) {
  const DType dtype = index_dtype(x.size(-1) + x.size(-2));
  return iota(x.shape(), x.rank() - 1, dtype) - iota(x.shape(), x.rank() - 2, dtype) -
         integer_scalar(std::clamp(diagonal, -x.size(-2), x.size(-1)), dtype);
}

const OpFamily kArrange([] {
  lower("fill_.Scalar", [](const Tensor& self, const Scalar& fill) {
    write(self, to_checked_value(fill, dtype_of(self)));
  });
  lower("fill_.Tensor", [](const Tensor& self, const Tensor& fill) {
    TORCH_CHECK(fill.dim() == 0,
                "fill_ only supports 0-dimension value tensor but got tensor with ", fill.dim(),
                " dimensions.");
    write(self, read(fill, dtype_of(self)));
  });
  lower("zero_", [](const Tensor& self) { write(self, constant(0, dtype_of(self))); });
  lower("arange.start_out", arange);
  lower("range.out", range);
  lower("linspace.out", [](Call& call, const Scalar& start, const Scalar& end, int64_t steps) {
    return fill_output(call, spaced(call, start, end, steps));
  });
  lower("logspace.out",
        [](Call& call, const Scalar& start, const Scalar& end, int64_t steps, double base) {
          const Value exponents = spaced(call, start, end, steps);
          return fill_output(call, pow(like(exponents, base), exponents));
        });
  lower("tril_indices", triangle_indices<false>);
  lower("triu_indices", triangle_indices<true>);
  lower("eye.m_out", eye);
  lower("eye.out", [](Call& call, int64_t size) { return eye(call, size, size); });

  structured<structured_cat>("cat", cat);
  lower("_stack", [](at::TensorList tensors, int64_t dim) { return at::stack(tensors, dim); });
  lower("repeat", repeat);
  lower("roll", roll);
  lower("narrow_copy.out", [](const Tensor& self, int64_t dim, int64_t start, int64_t length) {
    return read(self.narrow(dim, start, length));
  });
  lower("channel_shuffle", [](Call& call, const Tensor& self, int64_t groups) {
    TORCH_CHECK(self.dim() > 2 && groups > 0 && self.size(1) % groups == 0,
                "channel_shuffle expects more than 2 dimensions, and channels that divide into ",
                groups, " groups, but got sizes ", self.sizes());
    call.define_output(0, self.sizes(), self.suggest_memory_format(), self.scalar_type());
    return read(self.unflatten(1, {groups, self.size(1) / groups}).transpose(1, 2));
  });
  lower("flip", [](Call& call, const Tensor& self, IntArrayRef dims) {
    call.define_output_like(self);
    const Value x = read(self);
    return dims.empty() ? x : reverse(x, axes_of(x, dims));
  });
  structured<structured_tril>(
      "tril", [](V x, int64_t diagonal) { return where(above(x, diagonal) <= 0, x, 0); });
  structured<structured_triu>(
      "triu", [](V x, int64_t diagonal) { return where(above(x, diagonal) >= 0, x, 0); });
});

}  // namespace
}  // namespace tpu::ops
