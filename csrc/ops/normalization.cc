// Layer and batch normalisation. Saved statistics are in the wide dtype, as on CUDA.
#include "ops/common.h"

namespace tpu::ops {
namespace {

struct Statistics {
  Value mean, variance;
};

Statistics statistics_of(V x, const Dims& axes) {
  const Value centre = mean(x, axes);
  const Value distance = x - unreduce(centre, x, axes);
  return {centre, mean(distance * distance, axes)};
}

// `centre` and `inverse_deviation` lack `axes`.
Value standardise(V x, const Dims& axes, V centre, V inverse_deviation) {
  return (x - unreduce(centre, x, axes)) * unreduce(inverse_deviation, x, axes);
}

// The gradient of standardise, where the statistics are those of its input.
Value standardise_backward(V grad, V standard, const Dims& axes, V inverse_deviation) {
  const auto average = [&](V x) { return unreduce(mean(x, axes), x, axes); };
  return (grad - average(grad) - standard * average(grad * standard)) *
         unreduce(inverse_deviation, grad, axes);
}

// `weight` and `bias` are optional, and lack `axes`.
Value affine(Value x, const Dims& axes, V weight, V bias) {
  if (weight) x = x * unreduce(convert(weight, x.dtype()), x, axes);
  return bias ? x + unreduce(convert(bias, x.dtype()), x, axes) : x;
}

Values layer_norm(V input, IntArrayRef normalized, V weight, V bias, double eps) {
  require_kind(input.dtype(), kFloat);
  const int64_t split = input.rank() - std::ssize(normalized);
  TORCH_CHECK(!normalized.empty() && split >= 0 &&
                  input.shape().slice(split, input.rank()) == to_dims(normalized),
              "Given normalized_shape=", normalized,
              ", expected input that ends with it, but got input of size", to_sizes(input.shape()));
  for (V parameter : {weight, bias}) {
    TORCH_CHECK(!parameter || parameter.shape() == to_dims(normalized),
                "Expected weight and bias to be of same shape as normalized_shape ", normalized,
                ", but got ", to_sizes(parameter.shape()));
  }
  const Value x = widen(input);
  const Dims inner = all_axes(x.rank()).slice(split, x.rank());
  const auto [centre, variance] = statistics_of(x, inner);
  const Value inverse_deviation = rsqrt(variance + like(x, eps));
  const Value y =
      affine(standardise(x, inner, centre, inverse_deviation), all_axes(split), weight, bias);
  return {convert(y, input.dtype()), reshape(centre, kept_shape(x, inner)),
          reshape(inverse_deviation, kept_shape(x, inner))};
}

Values layer_norm_backward(V output_grad, V input, IntArrayRef normalized, V centre, V inverse,
                           V weight, V bias, std::array<bool, 3> wanted) {
  const Value x = widen(input), grad = convert(output_grad, x.dtype());
  const int64_t split = x.rank() - std::ssize(normalized);
  const Dims outer = all_axes(split), inner = all_axes(x.rank()).slice(split, x.rank());
  const auto per_row = [&](V saved) {
    return reshape(convert(saved, x.dtype()), x.shape().slice(0, split));
  };
  const Value standard = standardise(x, inner, per_row(centre), per_row(inverse));
  const Value input_grad =
      standardise_backward(affine(grad, outer, weight, {}), standard, inner, per_row(inverse));
  return {wanted[0] ? convert(input_grad, input.dtype()) : Value(),
          wanted[1] && weight ? convert(sum(grad * standard, outer), weight.dtype()) : Value(),
          wanted[2] && bias ? convert(sum(grad, outer), bias.dtype()) : Value()};
}

Dims all_but_channels(V x) {
  TORCH_CHECK(x.rank() >= 2, "batch norm expected at least 2 dimensions, but got ", x.rank());
  return remove_axes(all_axes(x.rank()), {1});
}

void update_running(at::OptionalTensorRef running, V latest, double momentum) {
  if (!running) return;
  write(*running, read(*running, latest.dtype()) * like(latest, 1 - momentum) +
                      latest * like(latest, momentum));
}

// Its schema hides that it updates the running statistics, so the fallback would lose them.
Values batch_norm(Call& call, const Tensor& input, V weight, V bias,
                  at::OptionalTensorRef running_mean, at::OptionalTensorRef running_variance,
                  bool training, double momentum, double eps) {
  require_kind(dtype_of(input), kFloat);
  TORCH_CHECK(training || (running_mean && running_variance),
              "running_mean and running_var must be defined in evaluation mode");
  call.plan_output_like(input);
  const Value x = widen(read(input));
  const Dims axes = all_but_channels(x);
  const auto [centre, variance] =
      training ? statistics_of(x, axes)
               : Statistics{read(*running_mean, x.dtype()), read(*running_variance, x.dtype())};
  const Value inverse_deviation = rsqrt(variance + like(x, eps));
  const Value y = affine(standardise(x, axes, centre, inverse_deviation), axes, weight, bias);
  if (!training) return {y, zeros({0}, x.dtype()), zeros({0}, x.dtype())};
  update_running(running_mean, centre, momentum);
  update_running(running_variance, variance * count(x, axes) / (count(x, axes) - 1), momentum);
  return {y, centre, inverse_deviation};
}

Values batch_norm_backward(V output_grad, V input, V weight, V running_mean, V running_variance,
                           V saved_mean, V saved_inverse, bool training, double eps,
                           std::array<bool, 3> wanted) {
  const Value x = widen(input), grad = convert(output_grad, x.dtype());
  const Dims axes = all_but_channels(x);
  const Value inverse = training ? convert(saved_inverse, x.dtype())
                                 : rsqrt(convert(running_variance, x.dtype()) + like(x, eps));
  const Value standard =
      standardise(x, axes, convert(training ? saved_mean : running_mean, x.dtype()), inverse);
  const Value standard_grad = affine(grad, axes, weight, {});
  const Value input_grad = training ? standardise_backward(standard_grad, standard, axes, inverse)
                                    : standard_grad * unreduce(inverse, x, axes);
  const DType parameter_dtype = (weight ? weight : input).dtype();
  return {wanted[0] ? convert(input_grad, input.dtype()) : Value(),
          wanted[1] ? convert(sum(grad * standard, axes), parameter_dtype) : Value(),
          wanted[2] ? convert(sum(grad, axes), parameter_dtype) : Value()};
}

const OpFamily kNormalization([] {
  lower("native_layer_norm", layer_norm);
  lower("native_layer_norm_backward", layer_norm_backward);
  lower("native_batch_norm", batch_norm);
  lower("native_batch_norm_backward", batch_norm_backward);
});

}  // namespace
}  // namespace tpu::ops
