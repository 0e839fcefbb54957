// Normalisation. Saved statistics have the dtypes that they have on CUDA.
#include "torch/ops/common.h"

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
  return other_axes(x, {1});
}

void update_running(at::OptionalTensorRef mean, at::OptionalTensorRef variance,
                    const Statistics& latest, V samples, double momentum) {
  const auto blend = [&](const Tensor& running, V x) {
    write(running, read(running, x.dtype()) * like(x, 1 - momentum) + x * like(x, momentum));
  };
  if (mean) blend(*mean, latest.mean);
  if (variance) blend(*variance, latest.variance * samples / (samples - 1));
}

// Its schema hides that it updates the running statistics.
Values batch_norm(Call& call, const Tensor& input, V weight, V bias,
                  at::OptionalTensorRef running_mean, at::OptionalTensorRef running_variance,
                  bool training, double momentum, double eps) {
  require_kind(dtype_of(input), kFloat);
  TORCH_CHECK(training || (running_mean && running_variance),
              "running_mean and running_var must be defined in evaluation mode");
  call.define_output_like(input);
  const Value x = widen(read(input));
  const Dims axes = all_but_channels(x);
  const auto [centre, variance] =
      training ? statistics_of(x, axes)
               : Statistics{read(*running_mean, x.dtype()), read(*running_variance, x.dtype())};
  const Value inverse_deviation = rsqrt(variance + like(x, eps));
  const Value y = affine(standardise(x, axes, centre, inverse_deviation), axes, weight, bias);
  if (!training) return {y, zeros({0}, x.dtype()), zeros({0}, x.dtype())};
  update_running(running_mean, running_variance, {centre, variance}, count(x, axes), momentum);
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

// SyncBatchNorm takes batch_norm in steps, and exchanges their results between processes.

Values batch_statistics(V input, double eps) {
  const Value x = floating(input);
  const auto [centre, variance] = statistics_of(x, all_but_channels(x));
  return {centre, rsqrt(variance + like(x, eps))};
}

// `centres` and `inverses` have a row for each process.
Values merge_statistics(V /*input*/, V centres, V inverses, at::OptionalTensorRef running_mean,
                        at::OptionalTensorRef running_variance, double momentum, double eps,
                        V counts) {
  const Value samples = sum(convert(counts, centres.dtype()));
  const Value share = unsqueeze(convert(flatten(counts), centres.dtype()) / samples, 1);
  const auto average = [&](V x) { return sum(where(share > 0, share * x, 0), {0}); };
  const Value centre = average(centres), distance = centres - centre;
  const Value variance =
      average(1 / (inverses * inverses) - like(centre, eps) + distance * distance);
  update_running(running_mean, running_variance, {centre, variance}, samples, momentum);
  return {centre, rsqrt(variance + like(centre, eps))};
}

Value normalise_batch(Call& call, const Tensor& input, V weight, V bias, V centre, V inverse) {
  if (call.form() == Call::Form::Functional) call.define_output_like(input);
  const Value x = floating(read(input));
  const Dims axes = all_but_channels(x);
  return convert(affine(standardise(x, axes, centre, inverse), axes, weight, bias),
                 dtype_of(input));
}

Values sum_batch_gradients(V output_grad, V input, V centre, V inverse, V weight, bool for_input,
                           bool for_weight, bool for_bias) {
  const Value x = floating(input), grad = convert(output_grad, x.dtype());
  const Dims axes = all_but_channels(x);
  const Value total = sum(grad, axes), moment = sum(grad * (x - unreduce(centre, x, axes)), axes);
  const DType dtype = (weight ? weight : centre).dtype();
  return {for_input ? total : Value(), for_input ? moment : Value(),
          for_weight ? convert(moment * inverse, dtype) : Value(),
          for_bias ? convert(total, dtype) : Value()};
}

Value batch_input_gradient(V output_grad, V input, V centre, V inverse, V weight, V total, V moment,
                           V counts) {
  const Value x = floating(input), samples = convert(sum(counts), x.dtype());
  const Dims axes = all_but_channels(x);
  const Value explained = affine(standardise(x, axes, centre, inverse), axes,
                                 moment * inverse / samples, total / samples);
  const Value unexplained = convert(output_grad, x.dtype()) - explained;
  return convert(affine(unexplained * unreduce(inverse, x, axes), axes, weight, {}), input.dtype());
}

// [batch, groups, channels of a group, positions].
Value grouped(V x, int64_t batch, int64_t channels, int64_t size, int64_t groups) {
  TORCH_CHECK(groups > 0 && channels % groups == 0,
              "Expected number of channels in input to be divisible by num_groups, but got ",
              channels, " and ", groups);
  return reshape(floating(x), {batch, groups, channels / groups, size});
}

Value per_group(V parameter, V x) {
  return parameter ? reshape(parameter, {x.size(1), x.size(2)}) : parameter;
}

Values group_norm(Call& call, const Tensor& input, V weight, V bias, int64_t batch,
                  int64_t channels, int64_t size, int64_t groups, double eps) {
  call.define_output(0, input.sizes(), input.suggest_memory_format(), input.scalar_type());
  const Value x = grouped(read(input), batch, channels, size, groups);
  const auto [centre, variance] = statistics_of(x, {2, 3});
  const Value inverse_deviation = rsqrt(variance + like(x, eps));
  const DType saved = weight ? weight.dtype() : dtype_of(input);
  return {affine(standardise(x, {2, 3}, centre, inverse_deviation), {0, 3}, per_group(weight, x),
                 per_group(bias, x)),
          convert(centre, saved), convert(inverse_deviation, saved)};
}

Values group_norm_backward(V output_grad, V input, V centre, V saved_inverse, V weight,
                           int64_t batch, int64_t channels, int64_t size, int64_t groups,
                           std::array<bool, 3> wanted) {
  const Value x = grouped(input, batch, channels, size, groups),
              grad = reshape(convert(output_grad, x.dtype()), x.shape());
  const Value inverse = convert(saved_inverse, x.dtype()),
              standard = standardise(x, {2, 3}, convert(centre, x.dtype()), inverse);
  const Value input_grad = standardise_backward(affine(grad, {0, 3}, per_group(weight, x), {}),
                                                standard, {2, 3}, inverse);
  return {wanted[0] ? convert(reshape(input_grad, input.shape()), input.dtype()) : Value(),
          wanted[1] ? convert(flatten(sum(grad * standard, {0, 3})), centre.dtype()) : Value(),
          wanted[2] ? convert(flatten(sum(grad, {0, 3})), centre.dtype()) : Value()};
}

Dims all_but(V x, int64_t dim) { return other_axes(x, {axis_of(x, dim)}); }

Values weight_norm(V direction, V size, int64_t dim) {
  const Value v = floating(direction),
              length = reshape(vector_norm(v, 2, all_but(v, dim)), size.shape());
  return {convert(v * (convert(size, v.dtype()) / length), direction.dtype()), length};
}

Values weight_norm_backward(V output_grad, V direction, V size, V length, int64_t dim) {
  const Value unit = widen(direction) / length, grad = widen(output_grad);
  const Value along = reshape(sum(grad * unit, all_but(unit, dim)), size.shape());
  return {convert(convert(size, unit.dtype()) / length * (grad - unit * along), direction.dtype()),
          convert(along, size.dtype())};
}

const OpFamily kNormalization([] {
  lower("native_group_norm", group_norm);
  lower("native_group_norm_backward", group_norm_backward);
  lower("_weight_norm_interface", weight_norm);
  lower("_weight_norm_interface_backward", weight_norm_backward);
  lower("native_layer_norm", layer_norm);
  lower("native_layer_norm_backward", layer_norm_backward);
  lower("native_batch_norm", batch_norm);
  lower("_native_batch_norm_legit", batch_norm);
  lower("_native_batch_norm_legit.no_stats", [](Call& call, const Tensor& input, V weight, V bias,
                                                bool training, double momentum, double eps) {
    return batch_norm(call, input, weight, bias, {}, {}, training, momentum, eps);
  });
  lower("_batch_norm_with_update", [](Call& call, const Tensor& input, V weight, V bias,
                                      at::OptionalTensorRef centre, at::OptionalTensorRef variance,
                                      double momentum, double eps) {
    Values results = batch_norm(call, input, weight, bias, centre, variance, true, momentum, eps);
    results.push_back(zeros({0}, DType::U8));
    return results;
  });
  lower("batch_norm_update_stats", [](V input, at::OptionalTensorRef running_mean,
                                      at::OptionalTensorRef running_variance, double momentum) {
    const Value x = floating(input);
    const Statistics latest = statistics_of(x, all_but_channels(x));
    update_running(running_mean, running_variance, latest, count(x, all_but_channels(x)), momentum);
    return Values{latest.mean, latest.variance};
  });
  lower("batch_norm_stats", batch_statistics);
  lower("batch_norm_gather_stats_with_counts", merge_statistics);
  lower("batch_norm_elemt", normalise_batch);
  lower("batch_norm_backward_reduce", sum_batch_gradients);
  lower("batch_norm_backward_elemt", batch_input_gradient);
  lower("native_batch_norm_backward", batch_norm_backward);
  lower("batch_norm_backward", batch_norm_backward);
});

}  // namespace
}  // namespace tpu::ops
