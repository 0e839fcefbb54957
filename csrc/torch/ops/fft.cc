// Fourier transforms, one axis at a time.
#include <cmath>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

Value along(V x, int64_t axis, Transform transform, int64_t length) {
  return move_axis(fft(move_axis(x, axis, x.rank() - 1), transform, length), x.rank() - 1, axis);
}

Value along_each(Value x, IntArrayRef dims, Transform transform) {
  for (const int64_t dim : dims) x = along(x, axis_of(x, dim), transform, x.size(dim));
  return x;
}

// `normalization` is 0 for none, 1 to divide by the root of the size, and 2 by the size.
Value normalise(V y, V signal, IntArrayRef dims, int64_t normalization, bool forward) {
  double size = 1;
  for (const int64_t dim : dims) size *= static_cast<double>(signal.size(dim));
  const double power = (forward ? 0 : 1) - static_cast<double>(normalization) / 2;
  return power == 0 ? y : y * like(y, std::pow(size, power));
}

int64_t last_axis(V x, IntArrayRef dims) {
  TORCH_CHECK(!dims.empty(), current_origin(), " expected at least one dimension");
  return c10::maybe_wrap_dim(dims.back(), x.rank(), /*wrap_scalar=*/false);
}

Value complex_to_complex(V x, IntArrayRef dims, int64_t normalization, bool forward) {
  const Value y = along_each(x, dims, forward ? Transform::Forward : Transform::Inverse);
  return normalise(y, x, dims, normalization, forward);
}

Value real_to_complex(V x, IntArrayRef dims, int64_t normalization, bool one_sided) {
  if (!one_sided)
    return complex_to_complex(convert(x, complex_dtype(x.dtype())), dims, normalization, true);
  const int64_t axis = last_axis(x, dims);
  const Value half = along(widen(x), axis, Transform::RealForward, x.size(axis));
  return normalise(along_each(half, dims.slice(0, dims.size() - 1), Transform::Forward), x, dims,
                   normalization, true);
}

Value complex_to_real(V x, IntArrayRef dims, int64_t normalization, int64_t length) {
  const int64_t axis = last_axis(x, dims);
  Dims shape = x.shape();
  shape[axis] = length / 2 + 1;
  const Value half =
      along_each(resize(x, shape), dims.slice(0, dims.size() - 1), Transform::Inverse);
  const Value y = along(half, axis, Transform::RealInverse, length);
  return normalise(y, y, dims, normalization, false);
}

const OpFamily kFft([] {
  lower("_fft_c2c", complex_to_complex);
  lower("_fft_r2c", real_to_complex);
  lower("_fft_c2r", complex_to_real);
});

}  // namespace
}  // namespace tpu::ops
