// Ops that make tensors from numbers, and that move elements without changing them.
#include <ATen/native/RangeUtils.h>
#include <ATen/ops/cat_meta.h>
#include <ATen/ops/tril_meta.h>
#include <ATen/ops/triu_meta.h>

#include "ops/common.h"

namespace tpu::ops {
namespace {

Value arange(Call& call, const Scalar& start, const Scalar& end, const Scalar& step) {
  require_kind(call.dtype(), kInteger | kFloat);
  const int64_t size = call.dtype() == DType::S64
                           ? at::native::compute_arange_size<int64_t>(start, end, step)
                           : at::native::compute_arange_size<double>(start, end, step);
  const Tensor& out = call.output();
  if (out.numel() != size) call.plan_output(0, {size}, {}, out.scalar_type());
  const DType dtype = wide(call.dtype());
  const Value values = to_value(start, dtype) + iota({size}, 0, dtype) * to_value(step, dtype);
  return reshape(convert(values, call.dtype()), to_dims(out.sizes()));
}

Value eye(Call& call, int64_t rows, int64_t columns) {
  TORCH_CHECK(rows >= 0 && columns >= 0, "eye: sizes must be greater or equal to 0, got ", rows,
              " and ", columns);
  return convert(iota({rows, columns}, 0, DType::S32) == iota({rows, columns}, 1, DType::S32),
                 call.dtype());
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
  TORCH_CHECK(!shifts.empty() && shifts.size() == std::max<size_t>(dims.size(), 1),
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
  lower("eye.m_out", eye);
  lower("eye.out", [](Call& call, int64_t size) { return eye(call, size, size); });

  structured<structured_cat>("cat", cat);
  lower("repeat", repeat);
  lower("roll", roll);
  lower("flip", [](Call& call, const Tensor& self, IntArrayRef dims) {
    call.plan_output_like(self);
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
