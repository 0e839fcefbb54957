// The rarer distributions.
#include "torch/ops/draw.h"

namespace tpu::ops {
namespace {

using std::numbers::pi;

// Proposes values until each element has had one accepted. A proposal gives its values and
// whether each is accepted.
template <class Propose>
Value by_rejection(Draw& draw, V wanted, DType dtype, const Propose& propose) {
  // Every method here accepts at least half, so only bad parameters get this far.
  constexpr int kMostTurns = 200;
  return while_loop(
      {zeros(wanted.shape(), dtype), wanted, constant(0, DType::S32)},
      [](const Values& state) { return amax(state[1]) & (state[2] < kMostTurns); },
      [&](const Values& state) {
        Draw fresh = draw.at_turn(state[2]);
        const auto [value, accepted] = propose(fresh);
        return Values{where(state[1], value, state[0]), state[1] & ~accepted, state[2] + 1};
      })[0];
}

// The logarithm of a sample, which for a small shape would underflow. Marsaglia and Tsang, "A
// simple method for generating gamma variables" (2000).
Value log_gamma(Draw& draw, V shape) {
  const DType dtype = shape.dtype();
  const Value d = where(shape < 1, shape + 1, shape) - 1.0 / 3;
  const Value boosted = by_rejection(draw, shape > 0, dtype, [&](Draw& fresh) {
    const Value x = fresh.normal(dtype), w = x / sqrt(9 * d), log_v = 3 * log1p(w);
    return std::pair(log(d) + log_v, (w > -1) & (-fresh.exponential(dtype) <
                                                 x * x / 2 + d * (log_v - expm1(log_v))));
  });
  return where(shape < 1, boosted - draw.exponential(dtype) / shape, boosted);
}

// Counts with a mean below this are found by walking up their distribution function.
constexpr double kSmallMean = 10;

// `first` is the probability of 0, and `ratio` gives that of k + 1 over that of k.
template <class Ratio>
Value by_inversion(Draw& draw, V first, const Ratio& ratio) {
  constexpr int kMostCount = 50;
  const Value level = draw.uniform(first.dtype());
  return for_loop(
      constant(kMostCount, first.dtype()), {zeros(first.shape(), first.dtype()), first, level},
      [&](V k, const Values& state) {
        const Value rest = state[2] - state[1];
        // Rounding may leave a rest that the tail can never use up.
        const Value goes_on = (rest >= 0) & (state[1] > epsilon(k.dtype()) / 64);
        return Values{state[0] + convert(goes_on, k.dtype()), state[1] * ratio(k), rest};
      })[0];
}

// The logarithm of a Poisson probability, with its large terms cancelled by Stirling's series.
Value log_poisson(V k, V mean) {
  const Value rest = where(k < 32, lgamma(k + 1) - k * log(maximum(k, 1)) + k,
                           log(2 * pi * k) / 2 + (1.0 / 12 - 1 / (360 * k * k)) / k);
  return k - mean - where(k == 0, 0, k * log1p((k - mean) / mean)) - rest;
}

// The hat function of Hoermann's transformed rejection, from "The transformed rejection method for
// generating Poisson random variables" and "The generation of binomial random variates" (1993).
template <class LogMass>
Value by_transformed_rejection(Draw& draw, V mean, V a, V b, V centre, V log_scale,
                               const LogMass& log_mass) {
  return by_rejection(draw, mean >= kSmallMean, mean.dtype(), [&](Draw& fresh) {
    const Value u = fresh.uniform(mean.dtype()) - 0.5, margin = 0.5 - abs(u);
    const Value k = floor((2 * a / margin + b) * u + centre);
    const Value height =
        log_scale - fresh.exponential(mean.dtype()) - log(a / (margin * margin) + b);
    return std::pair(k, (k >= 0) & (height <= log_mass(k)));
  });
}

Value poisson(Call& call, V self, const Generator& generator) {
  Draw draw(call, generator, self.shape());
  check(~(self >= 0), {Violation::BadValue});
  const Value rate = floating(self);
  const Value few = by_inversion(draw, exp(-rate), [&](V k) { return rate / (k + 1); });
  const Value b = 0.931 + 2.53 * sqrt(rate);
  const Value many = by_transformed_rejection(draw, rate, 0.02483 * b - 0.059, b, rate + 0.43,
                                              log(1.1239 + 1.1328 / (b - 3.4)),
                                              [&](V k) { return log_poisson(k, rate); });
  return convert(where(rate < kSmallMean, few, many), self.dtype());
}

Value binomial(Call& call, V trials, V probability, const Generator& generator) {
  const Dims shape = broadcast_shapes(trials.shape(), probability.shape());
  Draw draw(call, generator, shape);
  const Value n = broadcast_to(floating(trials), shape),
              given = convert(floating(probability), n.dtype());
  const Value p = maximum(minimum(given, 1 - given), 0), odds = p / (1 - p);
  const Value few =
      by_inversion(draw, exp(n * log1p(-p)), [&](V k) { return odds * (n - k) / (k + 1); });
  const Value deviation = sqrt(n * p * (1 - p)), b = 1.15 + 2.53 * deviation,
              mode = floor((n + 1) * p);
  const auto log_mass = [&](V k) {
    return where(k > n, -INFINITY, log_poisson(k, n * p) + log_poisson(n - k, n - n * p));
  };
  const Value many = by_transformed_rejection(draw, n * p, 0.0248 * b + 0.01 * p - 0.0873, b,
                                              n * p + 0.5, log((2.83 + 5.1 / b) * deviation),
                                              [&](V k) { return log_mass(k) - log_mass(mode); });
  const Value rarer = where(n * p < kSmallMean, few, many);
  return convert(where(isnan(given), NAN, where(given > 0.5, n - rarer, rarer)), trials.dtype());
}

// Samples stay inside the open interval that their distribution lives on.
double tiniest(DType dtype) { return 4 / largest(dtype) * (1 - epsilon(dtype) / 2); }

Value dirichlet(Call& call, V concentration, const Generator& generator) {
  Draw draw(call, generator, concentration.shape());
  const Value logs = at_least_1d(log_gamma(draw, floating(concentration)));
  const Dims axis{logs.rank() - 1};
  const Value weights = exp(logs - unreduce(amax(logs, axis), logs, axis));
  const DType dtype = concentration.dtype();
  const Value shares = clamp(weights / unreduce(sum(weights, axis), logs, axis), tiniest(dtype),
                             1 - epsilon(dtype) / 2);
  return reshape(convert(shares, dtype), concentration.shape());
}

// How a gamma sample moves with its shape at a fixed quantile. It is the derivative of the series
// and of the continued fraction of the incomplete gamma function, over the density.
Value gamma_slope(V a, V x, V digamma) {
  const Value large = a > (a.dtype() == DType::F64 ? 1e6 : 1e3), d = (x - a) / a;
  const Value turns = amax(ceil(40 + 9 * sqrt(where((a > 0) & ~large, a, 0)))),
              zero = zeros(a.shape(), a.dtype());
  const Values sums = for_loop(turns, {zero, zero, zero, zero}, [&](V turn, const Values& rest) {
    const Value k = turns - turn, series = x / (a + k) * (1 + rest[0]);
    const Value below = x - a + 2 * k + 1 + rest[2], fraction = k * (a - k) / below;
    return Values{series, (x * rest[1] - series) / (a + k), fraction,
                  (k - fraction * (rest[3] - 1)) / below};
  });
  const Value lead = log(x) - digamma, below = x - a + 1 + sums[2];
  const Value summed = x * where(x < a + 1, ((1 / a - lead) * (1 + sums[0]) - sums[1]) / a,
                                 (lead - (sums[3] - 1) / below) / below);
  // A large shape would take too many terms, and two of the expansion in 1 / a are enough.
  return where(large, where(d == 0, 1, (1 + d) * log1p(d) / d) + 1 / (6 * a), summed);
}

// The same for a sample of Beta(a, total - a), over 1 - x, from the continued fraction of the
// incomplete beta function. Beyond the mean, that of 1 - x converges faster. `shift` is the
// digamma of `total` less that of `a`.
Value beta_slope(V x, V a, V total, V shift) {
  constexpr double kLargestTotal = 1e10;  // Beyond it the fraction is cut short, to end in time.
  const Value low = x < (a + 1) / (total + 2), y = where(low, x, 1 - x);
  const Value p = where(low, a, total - a), q = total - p, dp = convert(low, x.dtype());
  const Value turns = amax(ceil(20 + 2 * sqrt(where(total > 0, minimum(total, kLargestTotal), 0))));
  const Value zero = zeros(y.shape(), y.dtype());
  const Values tail = for_loop(turns, {zero, zero}, [&](V turn, const Values& rest) {
    const Value k = turns - turn, m = k - 1, r = p + 2 * k;
    const Value unit = k * y / ((r - 1) * r), even = unit * (q - k);
    const Value d_even = unit * (1 - dp) - even * dp * (1 / (r - 1) + 1 / r);
    const Value odd = -(p + m) * (total + m) * y / ((r - 2) * (r - 1));
    const Value d_odd = odd * (1 / (total + m) + dp * (1 / (p + m) - 1 / (r - 2) - 1 / (r - 1)));
    const Value inner = even / (1 + rest[0]), d_inner = (d_even - inner * rest[1]) / (1 + rest[0]);
    const Value outer = odd / (1 + inner);
    return Values{outer, (d_odd - outer * d_inner) / (1 + inner)};
  });
  const Value fraction = 1 / (1 + tail[0]);
  return where(low, -x, x) / p * fraction * (log(x) + shift - dp / p - fraction * tail[1]);
}

// For the distributions that are a function of one uniform number.
template <class Quantile>
void fill_with(const Call& call, const Tensor& self, const Generator& generator,
               const Quantile& quantile) {
  Draw draw(call, generator, self);
  write(self,
        quantile(draw.open_uniform(self.scalar_type() == c10::kDouble ? DType::F64 : DType::F32)));
}

const OpFamily kDistributions([] {
  lower("exponential_",
        [](Call& call, const Tensor& self, double rate, const Generator& generator) {
          TORCH_CHECK(rate > 0, "exponential_ expects lambda > 0.0, but found lambda=", rate);
          require_kind(dtype_of(self), kFloat);
          fill_with(call, self, generator, [&](V u) { return -log(u) / like(u, rate); });
        });
  lower("cauchy_", [](Call& call, const Tensor& self, double median, double scale,
                      const Generator& generator) {
    TORCH_CHECK(scale > 0, "cauchy_ expects sigma > 0.0, but found sigma=", scale);
    require_kind(dtype_of(self), kFloat);
    fill_with(call, self, generator,
              [&](V u) { return like(u, median) + like(u, scale) * tan(pi * (u - 0.5)); });
  });
  lower("log_normal_", [](Call& call, const Tensor& self, double centre, double deviation,
                          const Generator& generator) {
    TORCH_CHECK(deviation > 0, "log_normal_ expects std > 0.0, but found std=", deviation);
    require_kind(dtype_of(self), kFloat);
    const Value standard = Draw(call, generator, self).normal(dtype_of(self));
    write(self, exp(like(standard, centre) + standard * like(standard, deviation)));
  });
  lower("geometric_", [](Call& call, const Tensor& self, double p, const Generator& generator) {
    TORCH_CHECK(p > 0 && p < 1, "geometric_ expects p to be in (0, 1), but got p=", p);
    fill_with(call, self, generator, [&](V u) { return ceil(log(u) / like(u, std::log1p(-p))); });
  });
  lower("poisson", poisson);
  lower("binomial", binomial);
  lower("_sample_dirichlet", dirichlet);
  lower("_standard_gamma", [](Call& call, V shape, const Generator& generator) {
    Draw draw(call, generator, shape.shape());
    return convert(maximum(exp(log_gamma(draw, floating(shape))), tiniest(shape.dtype())),
                   shape.dtype());
  });
  lower("_dirichlet_grad", [](V sample, const Tensor& part, const Tensor& total) {
    // The terms nearly cancel for large concentrations.
    const Tensor a = part.to(c10::kDouble), all = total.to(c10::kDouble);
    return convert(beta_slope(convert(floating(sample), DType::F64), read(a), read(all),
                              read(all.digamma().sub(a.digamma()))),
                   sample.dtype());
  });
  lower("_standard_gamma_grad", [](const Tensor& shape, V sample) {
    const Value a = floating(read(shape));
    return convert(
        gamma_slope(a, broadcast_to(widen(sample), a.shape()), widen(read(shape.digamma()))),
        dtype_of(shape));
  });
});

}  // namespace
}  // namespace tpu::ops
