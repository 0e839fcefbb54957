// Fused optimisers, and GradScaler's kernels. The _foreach_ ops need no lowering: PyTorch loops
// over the tensors, and the loop ends up in one program.
#include <cmath>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

using at::TensorList;

void require_lists(TensorList parameters, std::initializer_list<TensorList> lists) {
  for (const TensorList list : lists) {
    TORCH_CHECK(list.size() == parameters.size(), current_origin(), " expected lists of ",
                parameters.size(), " tensors, but got one of ", list.size());
  }
}

// What the optimisers share, for one parameter.
class Step {
 public:
  // The learning rate is a number or a tensor.
  Step(const Tensor& parameter, const Tensor& gradient, const c10::IValue& given_rate,
       bool maximize, V grad_scale, V found_inf)
      : dtype_(wide(dtype_of(parameter))), found_inf_(found_inf) {
    x = load(parameter);
    grad = load(gradient);
    rate = given_rate.isTensor() ? reshape(load(given_rate.toTensor()), {})
                                 : number(given_rate.toDouble());
    if (grad_scale) {
      grad = grad / reshape(convert(grad_scale, dtype_), {});
      store(gradient, grad);
    }
    if (maximize) grad = -grad;
  }

  Value number(double value) const { return scalar(value, dtype_); }
  Value load(const Tensor& tensor) const { return read(tensor, dtype_); }
  Value decayed_grad(double decay) const { return decay == 0 ? grad : grad + x * number(decay); }
  // A step that GradScaler found overflowing changes nothing.
  void store(const Tensor& tensor, V value) const {
    write(tensor, found_inf_ ? where(reshape(found_inf_, {}) != 0, load(tensor), value) : value);
  }

  Value x, grad, rate;

 private:
  DType dtype_;
  Value found_inf_;
};

enum class Decay : uint8_t { Coupled, Decoupled };

template <Decay kDecay>
void adam(TensorList parameters, TensorList grads, TensorList averages, TensorList squares,
          TensorList peaks, TensorList counts, const c10::IValue& rate, double beta1, double beta2,
          double decay, double eps, bool amsgrad, bool maximize, V grad_scale, V found_inf) {
  require_lists(parameters, {grads, averages, squares, counts, amsgrad ? peaks : counts});
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Step s(parameters[i], grads[i], rate, maximize, grad_scale, found_inf);
    const Value x = kDecay == Decay::Decoupled ? s.x * (1 - s.rate * s.number(decay)) : s.x;
    const Value grad = kDecay == Decay::Coupled ? s.decayed_grad(decay) : s.grad;
    const Value average = s.load(averages[i]) * s.number(beta1) + grad * s.number(1 - beta1);
    const Value square = s.load(squares[i]) * s.number(beta2) + grad * grad * s.number(1 - beta2);
    const Value peak = amsgrad ? maximum(s.load(peaks[i]), square) : square;
    // 1 - beta^count, without the cancellation.
    const Value count = reshape(s.load(counts[i]), {});
    const auto correction = [&](double beta) { return -expm1(count * s.number(std::log(beta))); };
    s.store(parameters[i], x - s.rate / correction(beta1) * average /
                                   (sqrt(peak) / sqrt(correction(beta2)) + s.number(eps)));
    s.store(averages[i], average);
    s.store(squares[i], square);
    if (amsgrad) s.store(peaks[i], peak);
  }
}

void sgd(TensorList parameters, TensorList grads, TensorList velocities, double decay,
         double momentum, const c10::IValue& rate, double dampening, bool nesterov, bool maximize,
         bool first, V grad_scale, V found_inf) {
  require_lists(parameters, {grads, momentum != 0 ? velocities : grads});
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Step s(parameters[i], grads[i], rate, maximize, grad_scale, found_inf);
    Value direction = s.decayed_grad(decay);
    if (momentum != 0) {
      const Value velocity =
          first ? direction
                : s.load(velocities[i]) * s.number(momentum) + direction * s.number(1 - dampening);
      s.store(velocities[i], velocity);
      direction = nesterov ? direction + velocity * s.number(momentum) : velocity;
    }
    s.store(parameters[i], s.x - s.rate * direction);
  }
}

void adagrad(TensorList parameters, TensorList grads, TensorList sums, TensorList counts,
             const c10::IValue& rate, double rate_decay, double decay, double eps, bool maximize,
             V grad_scale, V found_inf) {
  require_lists(parameters, {grads, sums, counts});
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Step s(parameters[i], grads[i], rate, maximize, grad_scale, found_inf);
    const Value grad = s.decayed_grad(decay), total = s.load(sums[i]) + grad * grad;
    const Value slowed = s.rate / (1 + (reshape(s.load(counts[i]), {}) - 1) * s.number(rate_decay));
    s.store(parameters[i], s.x - slowed * grad / (sqrt(total) + s.number(eps)));
    s.store(sums[i], total);
  }
}

void unscale(TensorList grads, const Tensor& found_inf, V inverse_scale) {
  Value found = read(found_inf);
  for (const Tensor& grad : grads) {
    const Value x = floating(read(grad));
    found = where(amin(isfinite(x)), found, 1);
    write(grad, x * reshape(convert(inverse_scale, x.dtype()), {}));
  }
  write(found_inf, found);
}

Value update_scale(V scale, const Tensor& streak, V found_inf, double growth, double backoff,
                   int64_t interval) {
  const Value failed = reshape(found_inf, {}) != 0, longer = reshape(read(streak), {}) + 1;
  const Value grows = longer == size_like(longer, interval), grown = scale * like(scale, growth);
  write(streak, where(failed | grows, 0, longer));
  return where(failed, scale * like(scale, backoff), where(grows & isfinite(grown), grown, scale));
}

const OpFamily kOptimizer([] {
  lower("_fused_adam_", adam<Decay::Coupled>);
  lower("_fused_adam_.tensor_lr", adam<Decay::Coupled>);
  lower("_fused_adamw_", adam<Decay::Decoupled>);
  lower("_fused_adamw_.tensor_lr", adam<Decay::Decoupled>);
  lower("_fused_sgd_", sgd);
  lower("_fused_sgd_.tensor_lr", sgd);
  lower("_fused_adagrad_", adagrad);
  lower("_fused_adagrad_.tensor_lr", adagrad);
  lower("_amp_foreach_non_finite_check_and_unscale_", unscale);
  lower("_amp_update_scale_", update_scale);
});

}  // namespace
}  // namespace tpu::ops
