// Activations and their derivatives.
#include <ATen/ops/_log_softmax_backward_data_meta.h>
#include <ATen/ops/_log_softmax_meta.h>
#include <ATen/ops/_softmax_backward_data_meta.h>
#include <ATen/ops/_softmax_meta.h>
#include <ATen/ops/gelu_backward_meta.h>
#include <ATen/ops/gelu_meta.h>
#include <ATen/ops/leaky_relu_backward_meta.h>
#include <ATen/ops/leaky_relu_meta.h>
#include <ATen/ops/sigmoid_backward_meta.h>
#include <ATen/ops/silu_backward_meta.h>
#include <ATen/ops/silu_meta.h>
#include <ATen/ops/softplus_backward_meta.h>
#include <ATen/ops/softplus_meta.h>
#include <ATen/ops/tanh_backward_meta.h>
#include <ATen/ops/threshold_backward_meta.h>
#include <ATen/ops/threshold_meta.h>

#include <numbers>

#include "ops/common.h"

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
Value float_operand(V x) {
  require_kind(x.dtype(), kFloat);
  return widen(at_least_1d(x));
}

Value sum_along(V x, int64_t axis) { return unreduce(sum(x, {axis}), x, {axis}); }
Value shifted_to_zero(V x, int64_t axis) { return x - unreduce(amax(x, {axis}), x, {axis}); }

const OpFamily kActivation([] {
  pointwise<SameDtype>("relu", [](V x) {
    TORCH_CHECK(x.dtype() != DType::Bool, "Boolean inputs not supported for relu");
    return maximum(x, 0);
  });
  arithmetic<structured_threshold>(
      "threshold", [](V x, V threshold, V fill) { return where(x <= threshold, fill, x); });
  arithmetic<structured_threshold_backward>("threshold_backward", [](V grad, V x, V threshold) {
    return where(x <= threshold, 0, grad);
  });
  arithmetic<structured_leaky_relu>("leaky_relu", [](V x, V slope) {
    require_kind(x.dtype(), kFloat);
    return where(x > 0, x, x * slope);
  });
  arithmetic<structured_leaky_relu_backward>(
      "leaky_relu_backward", [](V grad, V x, V slope) { return where(x > 0, grad, grad * slope); });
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
    call.plan_output_like(self);
    const Value x = widen(read(self));
    return Values{minimum(x, 0) - log1p(exp(-abs(x))), zeros({0}, dtype_of(self))};
  });
  arithmetic<Promoted>("log_sigmoid_backward", [](V grad, V x) { return grad * sigmoid(-x); });

  structured<structured__softmax>("_softmax", [](V x, int64_t dim) {
    const Value weights = exp(shifted_to_zero(float_operand(x), axis_of(x, dim)));
    return weights / sum_along(weights, axis_of(x, dim));
  });
  structured<structured__log_softmax>("_log_softmax", [](V x, int64_t dim) {
    const int64_t axis = axis_of(x, dim);
    const Value shifted = shifted_to_zero(float_operand(x), axis);
    return shifted - unreduce(log(sum(exp(shifted), {axis})), shifted, {axis});
  });
  structured<structured__softmax_backward_data>(
      "_softmax_backward_data", [](V grad, V output, int64_t dim) {
        const Value g = float_operand(grad), y = float_operand(output);
        return y * (g - sum_along(g * y, axis_of(g, dim)));
      });
  structured<structured__log_softmax_backward_data>(
      "_log_softmax_backward_data", [](V grad, V output, int64_t dim) {
        const Value g = float_operand(grad);
        return g - exp(float_operand(output)) * sum_along(g, axis_of(g, dim));
      });
});

}  // namespace
}  // namespace tpu::ops
