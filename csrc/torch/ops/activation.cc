// Activations and their derivatives.

#include <ATen/ops/_log_softmax_backward_data_meta.h>
#include <ATen/ops/_log_softmax_meta.h>
#include <ATen/ops/_softmax_backward_data_meta.h>
#include <ATen/ops/_softmax_meta.h>
#include <ATen/ops/elu_backward_meta.h>
#include <ATen/ops/elu_meta.h>
#include <ATen/ops/gelu_backward_meta.h>
#include <ATen/ops/gelu_meta.h>
#include <ATen/ops/glu_meta.h>
#include <ATen/ops/hardshrink_backward_meta.h>
#include <ATen/ops/hardshrink_meta.h>
#include <ATen/ops/hardsigmoid_backward_meta.h>
#include <ATen/ops/hardsigmoid_meta.h>
#include <ATen/ops/leaky_relu_backward_meta.h>
#include <ATen/ops/leaky_relu_meta.h>
#include <ATen/ops/logit_backward_meta.h>
#include <ATen/ops/mish_meta.h>
#include <ATen/ops/sigmoid_backward_meta.h>
#include <ATen/ops/silu_backward_meta.h>
#include <ATen/ops/silu_meta.h>
#include <ATen/ops/softplus_backward_meta.h>
#include <ATen/ops/softplus_meta.h>
#include <ATen/ops/softshrink_backward_meta.h>
#include <ATen/ops/softshrink_meta.h>
#include <ATen/ops/tanh_backward_meta.h>
#include <ATen/ops/threshold_backward_meta.h>
#include <ATen/ops/threshold_meta.h>
#include <cmath>
#include <numbers>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

constexpr double kInverseRoot2 = std::numbers::sqrt2 / 2;
constexpr double kRoot2OverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

bool uses_tanh(std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh",
              "approximate argument must be either none or tanh.");
  return approximate == "tanh";
}

Value gelu_tanh(V x) { return tanh(kRoot2OverPi * (x + kGeluCubic * x * x * x)); }

Value gelu(V x, std::string_view approximate) {
  return 0.5 * x * (1 + (uses_tanh(approximate) ? gelu_tanh(x) : erf(x * kInverseRoot2)));
}

Value gelu_backward(V grad, V x, std::string_view approximate) {
  if (!uses_tanh(approximate)) {
    return grad * 0.5 * (1 + erf(x * kInverseRoot2) + x * kRoot2OverPi * exp(-0.5 * x * x));
  }
  const Value t = gelu_tanh(x);
  return grad * 0.5 * (1 + t + x * (1 - t * t) * kRoot2OverPi * (1 + 3 * kGeluCubic * x * x));
}

// Gives a lowering along one dimension its operand in the dtype to compute in.
Value float_operand(V x) { return floating(at_least_1d(x)); }

Value elu_backward(V grad, V alpha, V scale, V input_scale, bool is_result, V x) {
  const Value negative = is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
  return grad * where(x <= 0, input_scale * negative, scale);
}

Value shrink_backward(V grad, V x, V limit) { return where(abs(x) <= limit, 0, grad); }

struct Gated {
  Value input, gate;

  Gated(V x, int64_t dim) {
    const int64_t axis = c10::maybe_wrap_dim(dim, x.rank(), /*wrap_scalar=*/false);
    const int64_t half = x.size(axis) / 2;
    input = narrow(floating(x), axis, 0, half);
    gate = narrow(floating(x), axis, half, half);
  }
};

Value glu_backward(V grad, V x, int64_t dim) {
  const auto [input, gate] = Gated(x, dim);
  const Value s = sigmoid(gate), g = widen(grad);
  return convert(concat({g * s, (1 - s) * s * input * g}, axis_of(x, dim)), x.dtype());
}

Value glu_tangent(V /*output*/, V x, V tangent, int64_t dim) {
  const Gated at(x, dim), along(tangent, dim);
  const Value s = sigmoid(at.gate);
  return convert(s * (along.input + at.input * (1 - s) * along.gate), x.dtype());
}

Value glu_backward_tangent(V /*result*/, V grad, V x, V grad_tangent, V tangent, int64_t dim) {
  const Gated at(x, dim), along(tangent, dim);
  const Value s = sigmoid(at.gate), slope = s * (1 - s), g = widen(grad), dg = widen(grad_tangent);
  const Value of_gate =
      slope * (dg * at.input + g * (along.input + at.input * (1 - 2 * s) * along.gate));
  return convert(concat({dg * s + g * slope * along.gate, of_gate}, axis_of(x, dim)), x.dtype());
}

Value logit(V x, std::optional<double> eps) {
  if (!eps || *eps < 0) return log(x / (1 - x));
  const Value low = like(x, *eps), p = where(x < low, low, where(x > 1 - low, 1 - low, x));
  return log(p / (1 - p));
}

Value logit_backward(V grad, V x, std::optional<double> eps) {
  const bool clamped = eps && *eps >= 0;
  const Value low = like(x, clamped ? *eps : 0);
  return where((x < low) | (x > 1 - low), clamped ? 0 : NAN, grad / (x * (1 - x)));
}

Value sum_along(V x, int64_t axis) { return unreduce(sum(x, {axis}), x, {axis}); }
Value shifted_to_zero(V x, int64_t axis) { return x - unreduce(amax(x, {axis}), x, {axis}); }

Value softmax(V x, int64_t dim) {
  const Value weights = exp(shifted_to_zero(float_operand(x), axis_of(x, dim)));
  return weights / sum_along(weights, axis_of(x, dim));
}

Value softmax_backward(V grad, V output, int64_t dim) {
  const Value g = float_operand(grad), y = float_operand(output);
  return y * (g - sum_along(g * y, axis_of(g, dim)));
}

// For scores of attention, a mask of type 0 is [queries, keys] and one of type 1 [batch, keys].
Value masked_softmax(V x, V mask, std::optional<int64_t> dim, std::optional<int64_t> type) {
  TORCH_CHECK(mask.dtype() == DType::Bool, "Mask should be a boolean tensor");
  TORCH_CHECK(type && *type >= 0 && *type <= 2, "Mask Type should be 0 (src_mask), ",
              "1 (src_key_padding_mask), or 2 (default_mask)");
  const Dims axes = x.rank() == 4 && mask.rank() == 2 && type != 2 ? Dims{type == 0 ? 2 : 0, 3}
                                                                   : all_axes(x.rank());
  Dims wanted;
  for (const int64_t axis : axes) wanted.push_back(x.size(axis));
  TORCH_CHECK(mask.shape() == wanted, "_masked_softmax expected a mask of sizes ", to_sizes(wanted),
              ", but got ", to_sizes(mask.shape()));
  const Value kept = where(broadcast(mask, x.shape(), axes), lowest(x.dtype()), x);
  return convert(softmax(kept, dim.value_or(-1)), x.dtype());
}

const OpFamily kActivation([] {
  pointwise<SameDtype>("relu", [](V x) {
    TORCH_CHECK(x.dtype() != DType::Bool, "Boolean inputs not supported for relu");
    return maximum(x, 0);
  });
  arithmetic<structured_threshold>(
      "threshold", [](V x, const Scalar& threshold, const Scalar& fill) {
        return where(x <= bound_like(x, threshold), bound_like(x, fill), x);
      });
  arithmetic<structured_threshold_backward>("threshold_backward", [](V grad, V x, V threshold) {
    return where(x <= threshold, 0, grad);
  });
  arithmetic<structured_leaky_relu>("leaky_relu", [](V x, V slope) {
    require_kind(x.dtype(), kFloat);
    return where(x > 0, x, x * slope);
  });
  arithmetic<structured_leaky_relu_backward>(
      "leaky_relu_backward", [](V grad, V x, V slope) { return where(x > 0, grad, grad * slope); });
  arithmetic<Promoted>("_prelu_kernel", [](V x, V slope) { return where(x > 0, x, x * slope); });
  lower("_prelu_kernel_backward", [](V grad, V x, V slope) {
    return Values{where(x > 0, grad, grad * slope), where(x > 0, 0, grad * x)};
  });
  arithmetic<structured_elu>("elu", [](V x, V alpha, V scale, V input_scale) {
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
  });
  arithmetic<structured_elu_backward>("elu_backward", elu_backward);
  pointwise<structured_hardshrink>("hardshrink",
                                   [](V x, V limit) { return where(abs(x) <= limit, 0, x); });
  pointwise<structured_hardshrink_backward>("hardshrink_backward", shrink_backward);
  arithmetic<structured_softshrink>("softshrink",
                                    [](V x, V limit) { return x - clamp(x, -limit, limit); });
  arithmetic<structured_softshrink_backward>("softshrink_backward", shrink_backward);
  pointwise<SameDtype>("hardtanh", [](V x, const Scalar& low, const Scalar& high) {
    return clamp(x, bound_like(x, low), bound_like(x, high));
  });
  arithmetic<Promoted>("hardtanh_backward", [](V grad, V x, V low, V high) {
    return where((x <= low) | (x >= high), 0, grad);
  });
  arithmetic<structured_hardsigmoid>("hardsigmoid",
                                     [](V x) { return clamp(floating(x) + 3, 0, 6) / 6; });
  arithmetic<structured_hardsigmoid_backward>(
      "hardsigmoid_backward", [](V grad, V x) { return where(abs(x) < 3, grad / 6, 0); });
  arithmetic<SameDtype>("hardswish", [](V x) { return x * clamp(floating(x) + 3, 0, 6) / 6; });
  arithmetic<Promoted>("hardswish_backward", [](V grad, V x) {
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad));
  });
  arithmetic<structured_mish>("mish", [](V x) { return x * tanh(log1p(exp(x))); });
  arithmetic<Promoted>("mish_backward", [](V grad, V x) {
    const Value t = tanh(log1p(exp(x)));
    return grad * (t + x * sigmoid(x) * (1 - t * t));
  });
  arithmetic<ToFloat>("logit", logit);
  arithmetic<structured_logit_backward>("logit_backward", logit_backward);
  structured<structured_glu>("glu", [](V x, int64_t dim) {
    const auto [input, gate] = Gated(x, dim);
    return input * sigmoid(gate);
  });
  lower("glu_backward", glu_backward);
  lower("glu_jvp", glu_tangent);
  lower("glu_backward_jvp", glu_backward_tangent);
  arithmetic<structured_gelu>("gelu", gelu);
  arithmetic<structured_gelu_backward>("gelu_backward", gelu_backward);
  arithmetic<structured_silu>("silu", [](V x) { return x / (1 + exp(-x)); });
  arithmetic<structured_silu_backward>("silu_backward", [](V grad, V x) {
    const Value s = sigmoid(x);
    return grad * s * (1 + x * (1 - s));
  });
  arithmetic<structured_softplus>("softplus", [](V x, V beta, V threshold) {
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
  });
  arithmetic<structured_softplus_backward>(
      "softplus_backward", [](V grad, V x, V beta, V threshold) {
        return where(x * beta > threshold, grad, grad * sigmoid(x * beta));
      });
  arithmetic<structured_sigmoid_backward>("sigmoid_backward",
                                          [](V grad, V y) { return grad * conj(y * (1 - y)); });
  arithmetic<structured_tanh_backward>("tanh_backward",
                                       [](V grad, V y) { return grad * conj(1 - y * y); });

  // The second output is scratch space of the CPU's kernel.
  lower("log_sigmoid_forward", [](Call& call, const Tensor& self) {
    call.define_output_like(self);
    const Value x = widen(read(self));
    return Values{minimum(x, 0) - log1p(exp(-abs(x))), zeros({0}, dtype_of(self))};
  });
  arithmetic<Promoted>("log_sigmoid_backward", [](V grad, V x) { return grad * sigmoid(-x); });

  structured<structured__softmax>("_softmax", softmax);
  structured<structured__log_softmax>("_log_softmax", [](V x, int64_t dim) {
    const int64_t axis = axis_of(x, dim);
    const Value shifted = shifted_to_zero(float_operand(x), axis);
    return shifted - unreduce(log(sum(exp(shifted), {axis})), shifted, {axis});
  });
  structured<structured__softmax_backward_data>("_softmax_backward_data", softmax_backward);
  lower("_masked_softmax", masked_softmax);
  lower("_masked_softmax_backward", [](V grad, V output, V mask, std::optional<int64_t> dim) {
    const Value y = where(mask, 0, output);
    return convert(where(mask, 0, softmax_backward(where(mask, 0, grad), y, dim.value_or(-1))),
                   grad.dtype());
  });
  structured<structured__log_softmax_backward_data>(
      "_log_softmax_backward_data", [](V grad, V output, int64_t dim) {
        const Value g = float_operand(grad);
        return g - exp(float_operand(output)) * sum_along(g, axis_of(g, dim));
      });
});

}  // namespace
}  // namespace tpu::ops
