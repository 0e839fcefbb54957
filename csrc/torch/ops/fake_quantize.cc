// The rounding that training for 8-bit inference simulates.
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

// With none, the whole tensor has one scale.
using Channels = std::optional<int64_t>;

Dims channel_axis(V x, const Channels& dim) {
  if (!dim) return {};
  return {c10::maybe_wrap_dim(dim.value(), x.rank(), /*wrap_scalar=*/false)};
}

Value along(V x, Channels dim, V parameter) {
  const Dims axis = channel_axis(x, dim);
  return broadcast(reshape(parameter, select_axes(x.shape(), axis)), x.shape(), axis);
}

// Gives the rounded values, and which were in range.
Values fake_quantize(V self, V scale, V zero, int64_t least, int64_t greatest) {
  TORCH_CHECK(least <= greatest, "`quant_min` should be less than or equal to `quant_max`.");
  const Value x = floating(self), step = convert(scale, x.dtype()),
              origin = convert(zero, x.dtype());
  const Value level = round(x * (1 / step)) + origin,
              kept = clamp(level, size_like(x, least), size_like(x, greatest));
  return {convert((kept - origin) * step, self.dtype()), kept == level};
}

Value is_on(V flag) { return reshape(flag, {}) != 0; }

Values only_if(V enabled, V x, const Values& rounded) {
  return {where(is_on(enabled), rounded[0], x), ~is_on(enabled) | rounded[1]};
}

// A zero point that is learned is a float.
Value whole_zero(V zero, int64_t least, int64_t greatest) {
  return clamp(round(zero), size_like(zero, least), size_like(zero, greatest));
}

Value learned(V x, V scale, V zero, Channels dim, int64_t least, int64_t greatest) {
  return fake_quantize(x, along(x, dim, scale), along(x, dim, whole_zero(zero, least, greatest)),
                       least, greatest)[0];
}

Values learned_backward(V output_grad, V self, V scale, V zero, Channels dim, int64_t least,
                        int64_t greatest, double factor) {
  const Value x = floating(self), step = convert(along(x, dim, scale), x.dtype());
  const Values rounded =
      fake_quantize(x, step, along(x, dim, whole_zero(zero, least, greatest)), least, greatest);
  const Value inside = rounded[1], grad = widen(output_grad) * like(x, factor);
  const auto total = [&](V terms, V parameter) {
    return convert(reshape(sum(terms, other_axes(x, channel_axis(x, dim))), parameter.shape()),
                   parameter.dtype());
  };
  return {where(inside, output_grad, 0),
          total(grad * (rounded[0] - where(inside, x, 0)) / step, scale),
          total(where(inside, 0, -grad * step), zero)};
}

// The scale and zero point that cover a range, which is first widened to hold 0.
Values covering(V smallest, V largest, int64_t least, int64_t greatest, bool symmetric) {
  constexpr double kSmallestScale = 6.1e-5, kScaleOfZeros = 0.1;
  const Value low = minimum(smallest, 0), high = maximum(largest, 0);
  const Value first = size_like(low, least), last = size_like(low, greatest),
              half = floor((last - first) / 2);
  const Value centred = (low < 0) & (high > 0) & constant(symmetric ? 1 : 0, DType::Bool);
  const Value exact =
      where(centred, maximum(-low / (half + 1), high / half), (high - low) / (last - first));
  const Value step = where(exact == 0, kScaleOfZeros, exact);
  const Value zero = where(centred, (first + last) / 2, first - low / step);
  return {maximum(step, kSmallestScale), whole_zero(zero, least, greatest)};
}

// Follows the range of `x` with a moving average, and rounds to that.
Values observe(V x, V observing, V rounding, const Tensor& lows, const Tensor& highs,
               const Tensor& scales, const Tensor& zeros, double rate, int64_t least,
               int64_t greatest, int64_t axis, bool per_channel, bool symmetric) {
  const Channels dim = per_channel ? Channels(axis) : std::nullopt;
  if (dim && lows.numel() == 0) {
    const int64_t channels = x.size(channel_axis(x, dim)[0]);
    lows.resize_(channels).fill_(INFINITY);
    highs.resize_(channels).fill_(-INFINITY);
    scales.resize_(channels).fill_(1);
    zeros.resize_(channels).zero_();
  }
  const auto set_if = [](V flag, const Tensor& state, V value) {
    write(state,
          where(is_on(flag), reshape(convert(value, dtype_of(state)), to_dims(state.sizes())),
                read(state)));
  };
  for (const auto& [state, combiner] : {std::pair(lows, Op::Min), std::pair(highs, Op::Max)}) {
    const Value old = flatten(read(state)),
                latest =
                    convert(reduce(combiner, x, other_axes(x, channel_axis(x, dim))), old.dtype());
    set_if(observing, state, where(isinf(old), latest, old + like(old, rate) * (latest - old)));
  }
  const Values chosen = covering(read(lows), read(highs), least, greatest, symmetric);
  set_if(rounding, scales, chosen[0]);
  set_if(rounding, zeros, chosen[1]);
  return only_if(
      rounding, x,
      fake_quantize(x, along(x, dim, read(scales)), along(x, dim, read(zeros)), least, greatest));
}

const OpFamily kFakeQuantize([] {
  lower("fake_quantize_per_tensor_affine_cachemask",
        [](V x, double scale, int64_t zero, int64_t least, int64_t greatest) {
          return fake_quantize(x, scalar(scale, DType::F32), integer_scalar(zero, DType::S32),
                               least, greatest);
        });
  lower("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
        [](V x, V scale, V zero, V enabled, int64_t least, int64_t greatest) {
          return only_if(
              enabled, x,
              fake_quantize(x, along(x, {}, scale), along(x, {}, zero), least, greatest));
        });
  lower("fake_quantize_per_channel_affine_cachemask",
        [](V x, V scale, V zero, int64_t dim, int64_t least, int64_t greatest) {
          return fake_quantize(x, along(x, dim, scale), along(x, dim, zero), least, greatest);
        });
  lower("_fake_quantize_learnable_per_channel_affine", learned);
  lower("_fake_quantize_learnable_per_channel_affine_backward", learned_backward);
  lower("_fake_quantize_learnable_per_tensor_affine",
        [](V x, V scale, V zero, int64_t least, int64_t greatest) {
          return learned(x, scale, zero, {}, least, greatest);
        });
  lower("_fake_quantize_learnable_per_tensor_affine_backward",
        [](V grad, V x, V scale, V zero, int64_t least, int64_t greatest, double factor) {
          // PyTorch rounds the zero point so here, unlike in the forward op.
          return learned_backward(grad, x, scale, trunc(zero + 0.5), {}, least, greatest, factor);
        });
  lower("_fused_moving_avg_obs_fq_helper", observe);
});

}  // namespace
}  // namespace tpu::ops
