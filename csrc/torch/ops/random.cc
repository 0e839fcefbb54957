// Uniform and normal numbers, and choices.
#include <ATen/native/DistributionTemplates.h>

#include "torch/ops/draw.h"

namespace tpu::ops {
namespace {

void require_probability(double p) {
  TORCH_CHECK(p >= 0 && p <= 1, current_origin(), " expects p to be in [0, 1], but got p=", p);
}

void uniform(Call& call, const Tensor& self, double from, double to, const Generator& generator) {
  TORCH_CHECK(from <= to, "uniform_ expects to return a [from, to) range, but found from=", from,
              " > to=", to);
  const DType dtype = dtype_of(self);
  const Value unit = Draw(call, generator, self).uniform(dtype);
  TORCH_CHECK(to - from <= largest(dtype), "uniform_ expects to-from to be at most the largest ",
              self.scalar_type(), ", but got from=", from, " and to=", to);
  const Value low = like(
      unit, is(unit.dtype(), kComplex) ? Scalar(c10::complex<double>(from, from)) : Scalar(from));
  const Value x = convert(low + unit * like(unit, to - from), dtype);
  write(self, where(x == like(x, to), convert(low, dtype), x));
}

// The largest whole number up to which `dtype` holds them all.
int64_t largest_whole(DType dtype) {
  if (is(dtype, kFloat)) return int64_t{1} << Draw::digits_of(dtype);
  require_kind(dtype, kBitwise);
  if (dtype == DType::Bool) return 1;
  const int64_t digits = std::min<int64_t>(8 * width(dtype) - (is(dtype, kSigned) ? 1 : 0), 63);
  return std::numeric_limits<int64_t>::max() >> (63 - digits);
}

void random_integers(Call& call, const Tensor& self, int64_t from, std::optional<int64_t> to,
                     const Generator& generator) {
  const DType dtype = dtype_of(self);
  TORCH_CHECK(!to || from < *to, "random_ expects 'from' to be less than 'to', but got from=", from,
              " >= to=", *to);
  const int64_t last = to ? *to - 1 : largest_whole(dtype);
  TORCH_CHECK(from <= last, "random_: from is out of bounds for ", self.scalar_type());
  at::native::templates::check_from_to_in_range(from, last, self.dtype());
  // Zero stands for all 2^64. Small ranges take 32 bits, at a bias below 1 in 4096.
  const uint64_t range = static_cast<uint64_t>(last) - static_cast<uint64_t>(from) + 1;
  Draw draw(call, generator, self);
  Value offset = range != 0 && range <= 1U << 20 ? draw.bits() : draw.long_bits();
  if (range != 0) offset = offset % integer_scalar(static_cast<int64_t>(range), offset.dtype());
  write(self, convert(offset, DType::S64) + integer_scalar(from, DType::S64));
}

Value multinomial(Call& call, V weights, int64_t samples, bool replacement,
                  const Generator& generator) {
  TORCH_CHECK(weights.rank() == 1 || weights.rank() == 2, "prob_dist must be 1 or 2 dim");
  TORCH_CHECK(is(weights.dtype(), kFloat),
              "multinomial only supports floating-point dtypes for input, got: ",
              info(weights.dtype()).name);
  TORCH_CHECK(call.form() != Call::Form::Out || call.output().scalar_type() == at::kLong,
              "multinomial expects Long tensor out, got: ", call.output().scalar_type());
  TORCH_CHECK(samples > 0, "cannot sample n_sample <= 0 samples");
  TORCH_CHECK(weights.size(-1) > 0 && (replacement || samples <= weights.size(-1)),
              "cannot sample n_sample > prob_dist.size(-1) samples without replacement");
  const int64_t axis = weights.rank() - 1;
  const Value p = widen(weights);
  check(amax(~((weights >= 0) & (weights < highest(weights.dtype()))), {axis}) |
            (amax(p, {axis}) == 0),
        {Violation::BadProbabilities});

  if (samples == 1 || !replacement) {
    // The first to finish in a race of exponential clocks.
    const Value speed = p / Draw(call, generator, p.shape()).exponential(p.dtype());
    return convert(samples == 1 ? unsqueeze(arg_extreme(Op::Max, speed, axis), axis)
                                : narrow(sort(speed, axis, true).indices, axis, 0, samples),
                   DType::S64);
  }
  Dims shape = p.shape();
  shape.back() = samples;
  const Value totals = scan(Op::Add, p, axis);
  const Value levels =
      Draw(call, generator, shape).open_uniform(p.dtype()) * unsqueeze(amax(totals, {axis}), axis);
  return convert(search_sorted(totals, levels, false), DType::S64);
}

Values dropout(Call& call, const Tensor& input, double p, std::optional<bool> train) {
  require_probability(p);
  call.define_output_like(input);
  const Value x = widen(read(input));
  if (!train.value_or(true)) return {x, broadcast_to(constant(1, DType::Bool), x.shape())};
  require_kind(x.dtype(), kInexact);
  const Value kept = Draw(call, std::nullopt, x.shape()).bernoulli(scalar(1 - p, DType::F32));
  return {x * convert(kept, x.dtype()) * like(x, p == 1 ? 0 : 1 / (1 - p)), kept};
}

// Each parameter is a tensor or a number.
Value normal(Call& call, const c10::IValue& centre, const c10::IValue& deviation,
             const Generator& generator) {
  const DType dtype = dtype_of((centre.isTensor() ? centre : deviation).toTensor());
  const auto value = [&](const c10::IValue& x) {
    return x.isTensor() ? read(x.toTensor(), wide(dtype)) : scalar(x.toDouble(), wide(dtype));
  };
  TORCH_CHECK(deviation.isTensor() ? !deviation.toTensor().is_complex() : deviation.toDouble() >= 0,
              "normal expects standard deviation to be real and std >= 0.0");
  const Value mean = value(centre), spread = value(deviation);
  const Value standard =
      Draw(call, generator, broadcast_shapes(mean.shape(), spread.shape())).normal(dtype);
  check(~(real_part(spread) >= 0), {Violation::BadDeviation});
  return convert(mean + standard * spread, dtype);
}

Value random_leaky_relu(Call& call, V self, const Tensor& noise, const Scalar& low,
                        const Scalar& high, bool training, const Generator& generator) {
  const Value x = floating(self);
  const Value share =
      training ? Draw(call, generator, x.shape()).uniform(x.dtype()) : constant(0.5, x.dtype());
  const Value slope = where(x <= 0, like(x, low) + share * (like(x, high) - like(x, low)), 1);
  if (training) write(noise, slope);
  return convert(x * slope, self.dtype());
}

const OpFamily kRandom([] {
  lower("uniform_", uniform);
  lower("normal_", [](Call& call, const Tensor& self, double centre, double deviation,
                      const Generator& generator) {
    TORCH_CHECK(deviation >= 0, "normal expects std >= 0.0, but found std ", deviation);
    const Value standard = Draw(call, generator, self).normal(dtype_of(self));
    write(self, like(standard, centre) + standard * like(standard, deviation));
  });
  lower("normal.Tensor_float", normal);
  lower("normal.float_Tensor", normal);
  lower("normal.Tensor_Tensor", normal);

  lower("bernoulli.out", [](Call& call, V p, const Generator& generator) {
    return convert(Draw(call, generator, p.shape()).bernoulli(checked_probabilities(p)),
                   call.dtype());
  });
  lower("bernoulli_.float",
        [](Call& call, const Tensor& self, double p, const Generator& generator) {
          require_probability(p);
          write(self, Draw(call, generator, self).bernoulli(scalar(p, DType::F32)));
        });
  lower("bernoulli_.Tensor", [](Call& call, const Tensor& self, V p, const Generator& generator) {
    write(self, Draw(call, generator, self).bernoulli(checked_probabilities(p)));
  });

  lower("random_.from", random_integers);
  lower("random_.to", [](Call& call, const Tensor& self, int64_t to, const Generator& generator) {
    random_integers(call, self, 0, to, generator);
  });
  lower("random_", [](Call& call, const Tensor& self, const Generator& generator) {
    random_integers(call, self, 0, std::nullopt, generator);
  });
  lower("randperm.generator_out", [](Call& call, int64_t size, const Generator& generator) {
    TORCH_CHECK(size >= 0, "n must be non-negative, got", size);
    // PyTorch lets bfloat16 round.
    TORCH_CHECK(call.dtype() == DType::BF16 || size - 1 <= largest_whole(call.dtype()),
                "randperm: n cannot be greater than ", largest_whole(call.dtype()), " + 1 for ",
                call.output().scalar_type());
    return convert(sort(Draw(call, generator, Dims{size}).long_bits(), 0, false).indices,
                   call.dtype());
  });
  lower("multinomial", multinomial);

  lower("rrelu_with_noise", random_leaky_relu);
  lower("native_dropout", dropout);
  lower("native_dropout_backward", [](V grad, V kept, double scale) {
    const DType dtype = is(grad.dtype(), kInexact) ? grad.dtype() : DType::F32;
    const Value g = convert(grad, wide(dtype));
    return convert(g * convert(kept, g.dtype()) * like(g, scale), dtype);
  });
});

}  // namespace
}  // namespace tpu::ops
