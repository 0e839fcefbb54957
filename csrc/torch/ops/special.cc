// The gamma and error functions' relatives, and orthogonal polynomials.
#include <ATen/ops/digamma_meta.h>
#include <ATen/ops/igamma_meta.h>
#include <ATen/ops/igammac_meta.h>
#include <ATen/ops/lgamma_meta.h>
#include <ATen/ops/polygamma_meta.h>
#include <ATen/ops/special_chebyshev_polynomial_t_meta.h>
#include <ATen/ops/special_chebyshev_polynomial_u_meta.h>
#include <ATen/ops/special_chebyshev_polynomial_v_meta.h>
#include <ATen/ops/special_chebyshev_polynomial_w_meta.h>
#include <ATen/ops/special_entr_meta.h>
#include <ATen/ops/special_erfcx_meta.h>
#include <ATen/ops/special_hermite_polynomial_h_meta.h>
#include <ATen/ops/special_hermite_polynomial_he_meta.h>
#include <ATen/ops/special_laguerre_polynomial_l_meta.h>
#include <ATen/ops/special_legendre_polynomial_p_meta.h>
#include <ATen/ops/special_log_ndtr_meta.h>
#include <ATen/ops/special_ndtri_meta.h>
#include <ATen/ops/special_shifted_chebyshev_polynomial_t_meta.h>
#include <ATen/ops/special_shifted_chebyshev_polynomial_u_meta.h>
#include <ATen/ops/special_shifted_chebyshev_polynomial_v_meta.h>
#include <ATen/ops/special_shifted_chebyshev_polynomial_w_meta.h>
#include <ATen/ops/special_zeta_meta.h>
#include <cmath>
#include <numbers>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

using std::numbers::pi, std::numbers::sqrt2, std::numbers::inv_sqrtpi;

// B2, B4, B6 and so on.
constexpr std::array kBernoulli = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                   5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
// Asymptotic series in those numbers are exact to 16 digits from here on.
constexpr int kAsymptotic = 10;

Value digamma(V self) {
  const Value x = where(self < 0, 1 - self, self);
  const Value shifted = x + kAsymptotic;
  Value series = constant(0, x.dtype());
  for (int k = kBernoulli.size(); k > 0; --k)
    series = (series + kBernoulli[k - 1] / (2 * k)) / (shifted * shifted);
  Value result = log(shifted) - 0.5 / shifted - series;
  for (int k = kAsymptotic - 1; k >= 0; --k) result = result - 1 / (x + k);
  const Value reflected =
      where(self == floor(self), NAN, result - pi / tan(pi * (self - round(self))));
  return where(self == 0, -1 / self, where(self < 0, reflected, result));
}

// Hurwitz's, by the Euler-Maclaurin formula.
Value zeta(V s, V q) {
  const Value pole = (q <= 0) & (q == floor(q));
  const Value first = broadcast_to(where(pole, 1, q), broadcast_shapes(s.shape(), q.shape()));
  const Value terms = kAsymptotic + ceil(maximum(where(isnan(first), 0, -first), 0));
  const Value head =
      for_loop(amax(terms), {zeros(first.shape(), s.dtype())}, [&](V k, const Values& total) {
        return Values{total[0] + where(k < terms, pow(first + k, -s), 0)};
      })[0];
  const Value next = first + terms, power = pow(next, -s);
  Value tail = power * next / (s - 1) + power / 2;
  Value term = power * s / next / 2;
  for (int k = 1; k <= std::ssize(kBernoulli); ++k) {
    tail = tail + kBernoulli[k - 1] * term;
    term = term * (s + (2 * k - 1)) / next * (s + 2 * k) / next / ((2 * k + 1) * (2 * k + 2));
  }
  const Value infinity = highest(s.dtype());
  return where(
      s == 1, infinity,
      where(s < 1, NAN, where(pole, infinity, head + where(isinf(s) & (head != 0), 0, tail))));
}

Value polygamma(int64_t order, V x) {
  if (order == 0) return digamma(x);
  const auto n = static_cast<double>(order);
  if (order > 1)
    return like(x, (order % 2 == 0 ? -1 : 1) * std::tgamma(n + 1)) * zeta(like(x, n + 1), x);
  const Value direct = zeta(constant(2, x.dtype()), where(x < 0.5, 1 - x, x));
  const Value sine = sin(pi * x);
  return where(x < 0.5, pi * pi / (sine * sine) - direct, where(isinf(x), 0, direct));
}

// d - log(1 + d), whose terms cancel when d is small.
Value log1p_deficit(V d) {
  const Value t = d / (2 + d);
  Value series = constant(0, d.dtype());
  for (int k = d.dtype() == DType::F64 ? 33 : 15; k > 1; k -= 2)
    series = (series + 1.0 / k) * t * t;
  return where(abs(d) < 0.5, t * (d - 2 * series), d - log1p(d));
}

// Temme's uniform expansion (DLMF 8.12). For a large `a`, all is 0 or 1 unless `eta` is small.
template <bool kUpper>
Value incomplete_gamma_of_large_shape(V a, V x) {
  const Value deficit = log1p_deficit((x - a) / a), side = sign(x - a);
  const Value eta = side * sqrt(minimum(2 * deficit, 1));
  const auto of_eta = [&](std::initializer_list<double> highest_first) {
    Value total = constant(0, eta.dtype());
    for (const double coefficient : highest_first) total = total * eta + coefficient;
    return total;
  };
  const Value terms =
      of_eta({1. / 25515, -139. / 777600, 1. / 2835, 1. / 864, -2. / 135, 1. / 12, -1. / 3}) +
      (of_eta({-77. / 77760, 1. / 378, -1. / 288, -1. / 540}) + 25. / 6048 / a) / a;
  const Value rest = exp(-a * deficit) * rsqrt(2 * pi * a) * terms, z = side * sqrt(a * deficit);
  return kUpper ? erfc(z) / 2 + rest : erfc(-z) / 2 - rest;
}

// x^a e^-x / gamma(a). The logarithms of these cancel unless `a` is small, so Stirling's series
// takes their difference.
Value gamma_density(V a, V x) {
  const Value t = (x - a) / a, r = 1 / (a * a);
  const Value rest =
      (1.0 / 12 - r * (1.0 / 360 - r * (1.0 / 1260 - r * (1.0 / 1680 - r / 1188)))) / a;
  const Value exponent = a * (where(abs(t) < 0.5, log1p(t), log(x / a)) - t) - rest;
  return where(a < (a.dtype() == DType::F64 ? 20 : 4), exp(a * log(x) - x - lgamma(a)),
               sqrt(a / (2 * pi)) * exp(exponent));
}

// The regularised incomplete gamma function: by its series up to x = a + 1, and by Legendre's
// continued fraction for its complement beyond. Their terms grow in number, and lose digits, with
// the shape.
template <bool kUpper>
Value incomplete_gamma(V shape, V point) {
  require_kind(shape.dtype(), kFloat);
  const Value regular = (shape > 0) & (point > 0) & isfinite(shape) & isfinite(point);
  const Value large = shape > (shape.dtype() == DType::F64 ? 1e4 : 100);
  const Value a = where(regular & ~large, shape, 1), x = where(regular, point, 1);
  const Value by_series = x < a + 1;
  const Value turns = amax(ceil(40 + 9 * sqrt(a)));
  // Both are summed from their far ends.
  const Values sums = for_loop(turns, {zeros(a.shape(), a.dtype()), zeros(a.shape(), a.dtype())},
                               [&](V turn, const Values& rest) {
                                 const Value k = turns - turn;
                                 return Values{x / (a + k) * (1 + rest[0]),
                                               k * (a - k) / (x - a + 2 * k + 1 + rest[1])};
                               });
  const Value part =
      gamma_density(a, x) * where(by_series, (1 + sums[0]) / a, 1 / (x - a + 1 + sums[1]));
  // PyTorch takes these limits even when the other argument is NaN.
  const Value one = ((shape == 0) & (point > 0)) | isinf(point), zero = (point == 0) | isinf(shape);
  const Value undefined = (shape < 0) | (point < 0) | (shape == point) | ~(one | zero);
  const Value limit = where(undefined, NAN, convert(kUpper ? zero : one, a.dtype()));
  const Value summed = where(kUpper ? ~by_series : by_series, part, 1 - part);
  return where(regular, where(large, incomplete_gamma_of_large_shape<kUpper>(shape, x), summed),
               limit);
}

// exp(x^2) erfc(x), with Laplace's continued fraction where the factors lose their digits.
Value erfcx(V x) {
  const bool is_double = x.dtype() == DType::F64;
  Value fraction = x;
  for (int k = is_double ? 30 : 16; k > 0; --k) fraction = x + 0.5 * k / fraction;
  return where(x > (is_double ? 4 : 2.5), inv_sqrtpi / fraction, exp(x * x) * erfc(x));
}

Value log_ndtr(V x) {
  const Value t = x / sqrt2;
  return where(x < -1, log(erfcx(-t) / 2) - t * t, log1p(-erfc(t) / 2));
}

// 2p - 1 loses the digits of a small p, so the tails are found by Newton's method.
Value ndtri(V p) {
  const Value tail = minimum(p, 1 - p), t = sqrt(-2 * log(tail));
  const Value root =
      for_loop(4, {log(t * std::sqrt(2 * pi)) / t - t}, [&](V /*turn*/, const Values& guess) {
        const Value x = guess[0], scaled = erfcx(-x / sqrt2);
        return Values{x - (log(scaled / 2) - x * x / 2 - log(tail)) * scaled * std::sqrt(pi / 2)};
      })[0];
  return where((tail > 0) & (tail < 0.05), where(p < 0.5, root, -root), sqrt2 * erfinv(2 * p - 1));
}

// The polynomial of degree 0 is 1, and that of degree 1 is `first`. `next` gives that of degree
// k + 1 from k and those of degrees k and k - 1.
template <class Next>
Value recurrence(V degree, V first, const Next& next) {
  const Dims shape = broadcast_shapes(first.shape(), degree.shape());
  const Value n = where(isfinite(degree), trunc(degree), -1);
  const Values start{broadcast_to(first, shape), broadcast_to(constant(1, n.dtype()), shape)};
  const Value last = for_loop(amax(n) - 1, start, [&](V turn, const Values& p) {
    return Values{where(turn + 1 < n, next(turn + 1, p[0], p[1]), p[0]), p[0]};
  })[0];
  return where(n < 0, 0, where(n == 0, 1, last));
}

// The four kinds differ in their polynomial of degree 1.
template <int kSlope, int kOffset>
Value chebyshev(V x, V n) {
  return recurrence(n, kSlope * x + kOffset,
                    [&](V /*k*/, V p, V before) { return 2 * x * p - before; });
}

template <int kSlope, int kOffset>
Value shifted_chebyshev(V x, V n) {
  return chebyshev<kSlope, kOffset>(2 * x - 1, n);
}

template <int kScale>
Value hermite(V x, V n) {
  return recurrence(n, kScale * x,
                    [&](V k, V p, V before) { return kScale * (x * p - k * before); });
}

Value laguerre(V x, V n) {
  return recurrence(
      n, 1 - x, [&](V k, V p, V before) { return ((2 * k + (1 - x)) * p - k * before) / (k + 1); });
}

Value legendre(V x, V n) {
  return recurrence(
      n, x, [&](V k, V p, V before) { return ((2 * k + 1) * x * p - k * before) / (k + 1); });
}

const OpFamily kSpecial([] {
  arithmetic<structured_lgamma>("lgamma", ir::lgamma);
  arithmetic<structured_digamma>("digamma", digamma);
  arithmetic<structured_polygamma>("polygamma", polygamma);
  arithmetic<structured_special_zeta>("special_zeta", zeta);
  arithmetic<structured_igamma>("igamma", incomplete_gamma<false>);
  arithmetic<structured_igammac>("igammac", incomplete_gamma<true>);
  lower("mvlgamma.out", [](const Tensor& self, int64_t p) { return self.mvlgamma(p); });

  arithmetic<structured_special_erfcx>("special_erfcx", erfcx);
  arithmetic<structured_special_log_ndtr>("special_log_ndtr", log_ndtr);
  arithmetic<structured_special_ndtri>("special_ndtri", ndtri);
  arithmetic<structured_special_entr>("special_entr", [](V x) {
    return where(x < 0, lowest(x.dtype()), where(x == 0, 0, -x * log(x)));
  });

  arithmetic<structured_special_chebyshev_polynomial_t>("special_chebyshev_polynomial_t",
                                                        chebyshev<1, 0>);
  arithmetic<structured_special_chebyshev_polynomial_u>("special_chebyshev_polynomial_u",
                                                        chebyshev<2, 0>);
  arithmetic<structured_special_chebyshev_polynomial_v>("special_chebyshev_polynomial_v",
                                                        chebyshev<2, -1>);
  arithmetic<structured_special_chebyshev_polynomial_w>("special_chebyshev_polynomial_w",
                                                        chebyshev<2, 1>);
  arithmetic<structured_special_shifted_chebyshev_polynomial_t>(
      "special_shifted_chebyshev_polynomial_t", shifted_chebyshev<1, 0>);
  arithmetic<structured_special_shifted_chebyshev_polynomial_u>(
      "special_shifted_chebyshev_polynomial_u", shifted_chebyshev<2, 0>);
  arithmetic<structured_special_shifted_chebyshev_polynomial_v>(
      "special_shifted_chebyshev_polynomial_v", shifted_chebyshev<2, -1>);
  arithmetic<structured_special_shifted_chebyshev_polynomial_w>(
      "special_shifted_chebyshev_polynomial_w", shifted_chebyshev<2, 1>);
  arithmetic<structured_special_hermite_polynomial_h>("special_hermite_polynomial_h", hermite<2>);
  arithmetic<structured_special_hermite_polynomial_he>("special_hermite_polynomial_he", hermite<1>);
  arithmetic<structured_special_laguerre_polynomial_l>("special_laguerre_polynomial_l", laguerre);
  arithmetic<structured_special_legendre_polynomial_p>("special_legendre_polynomial_p", legendre);
});

}  // namespace
}  // namespace tpu::ops
