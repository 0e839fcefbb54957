// Random numbers. Each element's bits are a function of the op's key and its own position.
#include <ATen/MemoryOverlap.h>

#include <bit>
#include <cmath>
#include <numbers>

#include "device/generator.h"
#include "ops/common.h"

namespace tpu::ops {
namespace {

using Generator = std::optional<at::Generator>;

class Draw {
 public:
  Draw(const Call& call, const Generator& generator, const Dims& shape) {
    const uint64_t key = next_random_key(generator, call.device());
    key_low_ = integer_scalar(static_cast<uint32_t>(key), DType::U32);
    key_high_ = integer_scalar(static_cast<int64_t>(key >> 32), DType::U32);
    // The sizes are run-time scalars, so that padding leaves every position where it was.
    const DType dtype = product(shape) >> 32 == 0 ? DType::U32 : DType::U64;
    position_ = shape.empty() ? constant(0, dtype) : iota(shape, 0, dtype);
    for (int64_t axis = 1; axis < shape.size(); ++axis) {
      position_ = position_ * integer_scalar(shape[axis], dtype) + iota(shape, axis, dtype);
    }
  }
  Draw(const Call& call, const Generator& generator, const Tensor& destination)
      : Draw(call, generator, to_dims(destination.sizes())) {
    at::assert_no_internal_overlap(destination);
  }

  // Each call gives fresh ones.
  Value bits() {
    Value stream = integer_constant(words_++ << 28, DType::U32);
    if (position_.dtype() == DType::U64) stream = stream | convert(position_ >> 32, DType::U32);
    return threefry(key_low_, key_high_, convert(position_, DType::U32), stream);
  }
  Value long_bits() {
    const Value high = convert(bits(), DType::U64) << 32;
    return high | convert(bits(), DType::U64);
  }

  // In [0, 1), with no more digits than `dtype` keeps, so that rounding cannot reach 1.
  Value uniform(DType dtype) {
    if (is(dtype, kComplex)) {
      const Value first = uniform(real_dtype(dtype));
      return complex(first, uniform(real_dtype(dtype)));
    }
    require_kind(dtype, kFloat);
    const int digits = digits_of(dtype);
    const Value whole = digits > 32 ? long_bits() >> (64 - digits) : bits() >> (32 - digits);
    return convert(whole, wide(dtype)) * std::ldexp(1.0, -digits);
  }

  // In (0, 1), for distributions with tails.
  Value open_uniform(DType dtype) {
    return maximum(uniform(wide(dtype)), std::ldexp(0.5, -digits_of(wide(dtype))));
  }

  Value normal(DType dtype) {
    if (!is(dtype, kComplex)) return std::numbers::sqrt2 * erfinv(2 * open_uniform(dtype) - 1);
    const Value first = normal(real_dtype(dtype));
    return complex(first, normal(real_dtype(dtype))) / std::numbers::sqrt2;
  }
  Value exponential(DType dtype) { return -log(open_uniform(dtype)); }
  Value bernoulli(V probability) { return uniform(probability.dtype()) < probability; }

  static int digits_of(DType dtype) {
    if (dtype == DType::F64 || dtype == DType::F32) return dtype == DType::F64 ? 53 : 24;
    TORCH_CHECK_NOT_IMPLEMENTED(width(dtype) == 2, "random numbers are not implemented for '",
                                info(dtype).name, "'");
    return dtype == DType::F16 ? 11 : 8;
  }

 private:
  Value key_low_, key_high_, position_;
  int64_t words_ = 0;
};

void require_probability(double p) {
  TORCH_CHECK(p >= 0 && p <= 1, current_origin(), " expects p to be in [0, 1], but got p=", p);
}

Value checked_probabilities(V p) {
  require_kind(p.dtype(), kFloat);
  return check(widen(p), ~((p >= 0) & (p <= 1)), Violation::BadProbabilities);
}

void uniform(Call& call, const Tensor& self, double from, double to, const Generator& generator) {
  TORCH_CHECK(from <= to, "uniform_ expects to return a [from, to) range, but found from=", from,
              " > to=", to);
  const DType dtype = dtype_of(self);
  const Value unit = Draw(call, generator, self).uniform(dtype);
  const Value low =
      like(unit, is(dtype, kComplex) ? Scalar(c10::complex<double>(from, from)) : Scalar(from));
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
  const int64_t least = is(dtype, kSigned) ? -largest_whole(dtype) - 1 : 0;
  TORCH_CHECK(
      from <= last && (is(dtype, kFloat) || (from >= least && last <= largest_whole(dtype))),
      "random_: the range from ", from, " to ", last, " is out of bounds for ", self.scalar_type());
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
  TORCH_CHECK(samples > 0, "cannot sample n_sample <= 0 samples");
  TORCH_CHECK(weights.size(-1) > 0 && (replacement || samples <= weights.size(-1)),
              "cannot sample n_sample > prob_dist.size(-1) samples without replacement");
  const int64_t axis = weights.rank() - 1;
  Value p = check(widen(weights), ~((weights >= 0) & (weights < highest(weights.dtype()))),
                  Violation::BadProbabilities);
  p = check(p, amax(p, {axis}) == 0, Violation::BadProbabilities);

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
  // Bisection for the first total that reaches each level.
  const DType dtype = index_dtype(p.size(axis));
  Value below = zeros(shape, dtype);
  for (auto step = std::bit_floor(static_cast<uint64_t>(p.size(axis))); step > 0; step /= 2) {
    const Value next = below + static_cast<double>(step);
    const Value probe = minimum(next, integer_scalar(p.size(axis), dtype)) - 1;
    below = where(gather(totals, all_axes(p.rank()), coordinates_along(p, axis, probe)) < levels,
                  next, below);
  }
  return convert(below, DType::S64);
}

Values dropout(Call& call, const Tensor& input, double p, std::optional<bool> train) {
  require_probability(p);
  call.plan_output_like(input);
  const Value x = widen(read(input));
  if (!train.value_or(true)) return {x, broadcast_to(constant(1, DType::Bool), x.shape())};
  require_kind(x.dtype(), kInexact);
  const Value kept = Draw(call, std::nullopt, x.shape()).bernoulli(scalar(1 - p, DType::F32));
  return {x * convert(kept, x.dtype()) * like(x, p == 1 ? 0 : 1 / (1 - p)), kept};
}

const OpFamily kRandom([] {
  lower("uniform_", uniform);
  lower("normal_", [](Call& call, const Tensor& self, double centre, double deviation,
                      const Generator& generator) {
    TORCH_CHECK(deviation >= 0, "normal expects std >= 0.0, but found std ", deviation);
    const Value standard = Draw(call, generator, self).normal(dtype_of(self));
    write(self, like(standard, centre) + standard * like(standard, deviation));
  });
  lower("exponential_",
        [](Call& call, const Tensor& self, double rate, const Generator& generator) {
          TORCH_CHECK(rate > 0, "exponential_ expects lambda > 0.0, but found lambda=", rate);
          require_kind(dtype_of(self), kFloat);
          const Value standard = Draw(call, generator, self).exponential(dtype_of(self));
          write(self, standard / like(standard, rate));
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
    return convert(sort(Draw(call, generator, Dims{size}).long_bits(), 0, false).indices,
                   call.dtype());
  });
  lower("multinomial", multinomial);

  lower("native_dropout", dropout);
  lower("native_dropout_backward", [](V grad, V kept, double scale) {
    const DType dtype = is(grad.dtype(), kInexact) ? grad.dtype() : DType::F32;
    const Value g = convert(grad, wide(dtype));
    return convert(g * convert(kept, g.dtype()) * like(g, scale), dtype);
  });
});

}  // namespace
}  // namespace tpu::ops
