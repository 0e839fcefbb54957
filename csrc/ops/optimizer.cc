// Fused optimisers. The _foreach_ ops need no lowering: PyTorch loops over the tensors, and the
#include <cmath>

#include "ops/common.h"

namespace tpu::ops {
namespace {

// loop ends up in one program.
using at::TensorList;

enum class Decay : uint8_t { Coupled, Decoupled };

// The learning rate is a number or a tensor.
template <Decay kDecay>
void adam(TensorList parameters, TensorList grads, TensorList averages, TensorList squares,
          TensorList peaks, TensorList steps, const c10::IValue& rate, double beta1, double beta2,
          double weight_decay, double eps, bool amsgrad, bool maximize, V grad_scale, V found_inf) {
  for (const TensorList list : {grads, averages, squares, steps, amsgrad ? peaks : steps}) {
    TORCH_CHECK(list.size() == parameters.size(), current_origin(), " expected lists of ",
                parameters.size(), " tensors, but got one of ", list.size());
  }
  // A step that GradScaler found overflowing changes nothing.
  const auto store = [&](const Tensor& tensor, V value) {
    write(tensor, found_inf ? where(reshape(found_inf, {}) != 0, read(tensor, value.dtype()), value)
                            : value);
  };
  for (size_t i = 0; i < parameters.size(); ++i) {
    const DType dtype = wide(dtype_of(parameters[i]));
    const auto number = [&](double value) { return scalar(value, dtype); };
    const Value lr =
        rate.isTensor() ? reshape(read(rate.toTensor(), dtype), {}) : number(rate.toDouble());
    Value x = read(parameters[i], dtype);
    Value grad = read(grads[i], dtype);
    if (grad_scale) {
      grad = grad / reshape(convert(grad_scale, dtype), {});
      store(grads[i], grad);
    }
    if (maximize) grad = -grad;
    if (kDecay == Decay::Decoupled) x = x * (1 - lr * number(weight_decay));
    if (kDecay == Decay::Coupled && weight_decay != 0) grad = grad + x * number(weight_decay);

    const Value average = read(averages[i], dtype) * number(beta1) + grad * number(1 - beta1);
    const Value square = read(squares[i], dtype) * number(beta2) + grad * grad * number(1 - beta2);
    const Value peak = amsgrad ? maximum(read(peaks[i], dtype), square) : square;
    // 1 - beta^step, without the cancellation.
    const Value step = reshape(read(steps[i], dtype), {});
    const auto correction = [&](double beta) { return -expm1(step * number(std::log(beta))); };
    store(parameters[i], x - lr / correction(beta1) * average /
                                 (sqrt(peak) / sqrt(correction(beta2)) + number(eps)));
    store(averages[i], average);
    store(squares[i], square);
    if (amsgrad) store(peaks[i], peak);
  }
}

const OpFamily kOptimizer([] {
  lower("_fused_adam_", adam<Decay::Coupled>);
  lower("_fused_adam_.tensor_lr", adam<Decay::Coupled>);
  lower("_fused_adamw_", adam<Decay::Decoupled>);
  lower("_fused_adamw_.tensor_lr", adam<Decay::Decoupled>);
});

}  // namespace
}  // namespace tpu::ops
