// Bessel and Airy functions: by power series near zero, and by an integral elsewhere. The formulas
// are those of chapters 9 and 10 of NIST's Digital Library of Mathematical Functions.
#include <ATen/ops/i0_meta.h>
#include <ATen/ops/special_airy_ai_meta.h>
#include <ATen/ops/special_bessel_j0_meta.h>
#include <ATen/ops/special_bessel_j1_meta.h>
#include <ATen/ops/special_bessel_y0_meta.h>
#include <ATen/ops/special_bessel_y1_meta.h>
#include <ATen/ops/special_i0e_meta.h>
#include <ATen/ops/special_i1_meta.h>
#include <ATen/ops/special_i1e_meta.h>
#include <ATen/ops/special_modified_bessel_i0_meta.h>
#include <ATen/ops/special_modified_bessel_i1_meta.h>
#include <ATen/ops/special_modified_bessel_k0_meta.h>
#include <ATen/ops/special_modified_bessel_k1_meta.h>
#include <ATen/ops/special_scaled_modified_bessel_k0_meta.h>
#include <ATen/ops/special_scaled_modified_bessel_k1_meta.h>
#include <ATen/ops/special_spherical_bessel_j0_meta.h>
#include <cmath>
#include <numbers>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

using std::numbers::pi, std::numbers::inv_sqrtpi;

constexpr double kNearZero = 2;
constexpr int kTermsNearZero = 14;

// The sum of y^k / (k! b (b + 1) ... (b + k - 1)).
Value hypergeometric(double b, V y, int terms = kTermsNearZero) {
  Value total = constant(1, y.dtype());
  for (int k = terms; k > 0; --k) total = 1 + total * y / (k * (b + k - 1));
  return total;
}

// K(z) divided by its asymptote: the mean of (1 + u / 2z)^(order - 1/2), where u has the gamma
// distribution of shape order + 1/2. With u = exp(t - exp(-t)), a plain sum converges very fast.
Value hankel_factor(double order, V z) {
  const Value t = iota({42}, 0, real_dtype(z.dtype())) * 0.2 - 4.4;
  const Value log_u = t - exp(-t), u = exp(log_u);
  const Value weight = exp((order + 0.5) * log_u - u) * (1 + exp(-t));
  const Value base = 1 + convert(u, z.dtype()) * unsqueeze(0.5 / z, z.rank());
  const Value power = order == 0   ? rsqrt(base)
                      : order == 1 ? sqrt(base)
                                   : exp((order - 0.5) * log(base));
  return sum(convert(weight / sum(weight), z.dtype()) * power, {z.rank()});
}

// exp(i (x - phase)) times the factor on the imaginary axis.
Value wave(double order, V x, double phase) {
  const Value shift = complex(constant(std::cos(phase), x.dtype()), -std::sin(phase));
  return complex(cos(x), sin(x)) * shift * hankel_factor(order, complex(0, -x));
}

// J + iY.
Value hankel(int order, V x) {
  const Value z = wave(order, x, pi * (order / 2.0 + 0.25)), size = sqrt(2 / (pi * x));
  return complex(size * real(z), size * imag(z));
}

// The series of K if `sign` is 1, and of -pi Y / 2 if it is -1.
Value second_kind_series(int order, V x, double sign) {
  const Value y = sign * x * x / 4, logarithm = log(x / 2) + std::numbers::egamma;
  Value term = constant(1, x.dtype()), total = constant(0, x.dtype());
  double harmonic = 0;
  for (int k = 1; k <= kTermsNearZero; ++k) {
    total = total + term * (harmonic + order / (2.0 * k) - logarithm);
    term = term * y / (k * (k + order));
    harmonic += 1.0 / k;
  }
  return where(x == 0, highest(x.dtype()), order == 0 ? total : 1 / x - sign * x / 2 * total);
}

template <int kOrder>
Value bessel_j(V x) {
  const Value series = hypergeometric(kOrder + 1, -x * x / 4);
  const Value far = real(hankel(kOrder, abs(x)));
  return where(abs(x) < kNearZero, kOrder == 0 ? series : x / 2 * series,
               kOrder == 0 ? far : sign(x) * far);
}

template <int kOrder>
Value bessel_y(V x) {
  return where(x < kNearZero, -2 / pi * second_kind_series(kOrder, x, -1), imag(hankel(kOrder, x)));
}

template <int kOrder, bool kScaled>
Value bessel_k(V x) {
  const Value near = second_kind_series(kOrder, x, 1);
  const Value far = sqrt(pi / (2 * x)) * hankel_factor(kOrder, x);
  return where(x < kNearZero, kScaled ? near * exp(x) : near, kScaled ? far : far * exp(-x));
}

// The terms of this series are all positive, so it serves until the asymptotic one is exact.
template <int kOrder, bool kScaled>
Value bessel_i(V self) {
  const bool is_double = self.dtype() == DType::F64;
  const Value x = abs(self);
  Value near = hypergeometric(kOrder + 1, x * x / 4, is_double ? 40 : 18);
  if (kOrder == 1) near = near * x / 2;
  Value far = constant(1, x.dtype());
  for (int k = is_double ? 24 : 12; k > 0; --k) {
    far = 1 + far * (((2 * k - 1) * (2 * k - 1) - 4 * kOrder) / (8.0 * k)) / x;
  }
  far = far / std::sqrt(2 * pi) / sqrt(x);
  const Value size = where(x < (is_double ? 18 : 8), kScaled ? near * exp(-x) : near,
                           kScaled ? far : far * exp(x));
  return kOrder == 0 ? size : where(self < 0, -size, size);
}

Value airy(V x) {
  const double at_zero = 1 / (std::cbrt(9.0) * std::tgamma(2.0 / 3));
  const double slope = -1 / (std::cbrt(3.0) * std::tgamma(1.0 / 3));
  const Value y = x * x * x / 9, root = sqrt(abs(x)), zeta = 2.0 / 3 * abs(x) * root;
  const Value near = at_zero * hypergeometric(2.0 / 3, y) + slope * x * hypergeometric(4.0 / 3, y);
  const Value far = where(x > 0, exp(-zeta) / 2 * hankel_factor(1.0 / 3, zeta),
                          real(wave(1.0 / 3, zeta, pi / 4)));
  return where(isinf(x), NAN, where(zeta < kNearZero, near, inv_sqrtpi / sqrt(root) * far));
}

// A periodic window is a symmetric one without its last point.
Value kaiser_window(int64_t length, bool periodic, double beta,
                    std::optional<c10::ScalarType> type) {
  const DType dtype = to_dtype(c10::dtype_or_default(type));
  TORCH_CHECK(length >= 0,
              "kaiser_window requires non-negative window_length, got window_length=", length);
  TORCH_CHECK(is(dtype, kFloat),
              "kaiser_window expects floating point dtypes, got: ", info(dtype).name);
  if (length <= 1) return broadcast_to(constant(1, dtype), {length});
  const Value n = convert(positions(length), wide(dtype)), b = like(n, std::abs(beta));
  const Value u = 2 * n / size_like(n, periodic ? length : length - 1) - 1;
  const Value x = b * sqrt(maximum(1 - u * u, 0));
  return convert(bessel_i<0, true>(x) / bessel_i<0, true>(b) * exp(x - b), dtype);
}

const OpFamily kBessel([] {
  constexpr double kUsualBeta = 12;
  lower("kaiser_window", [](int64_t length, std::optional<c10::ScalarType> type) {
    return kaiser_window(length, true, kUsualBeta, type);
  });
  lower("kaiser_window.periodic",
        [](int64_t length, bool periodic, std::optional<c10::ScalarType> type) {
          return kaiser_window(length, periodic, kUsualBeta, type);
        });
  lower("kaiser_window.beta", kaiser_window);
  arithmetic<structured_special_bessel_j0>("special_bessel_j0", bessel_j<0>);
  arithmetic<structured_special_bessel_j1>("special_bessel_j1", bessel_j<1>);
  arithmetic<structured_special_bessel_y0>("special_bessel_y0", bessel_y<0>);
  arithmetic<structured_special_bessel_y1>("special_bessel_y1", bessel_y<1>);
  arithmetic<structured_i0>("i0", bessel_i<0, false>);
  arithmetic<structured_special_i0e>("special_i0e", bessel_i<0, true>);
  arithmetic<structured_special_i1>("special_i1", bessel_i<1, false>);
  arithmetic<structured_special_i1e>("special_i1e", bessel_i<1, true>);
  arithmetic<structured_special_modified_bessel_i0>("special_modified_bessel_i0",
                                                    bessel_i<0, false>);
  arithmetic<structured_special_modified_bessel_i1>("special_modified_bessel_i1",
                                                    bessel_i<1, false>);
  arithmetic<structured_special_modified_bessel_k0>("special_modified_bessel_k0",
                                                    bessel_k<0, false>);
  arithmetic<structured_special_modified_bessel_k1>("special_modified_bessel_k1",
                                                    bessel_k<1, false>);
  arithmetic<structured_special_scaled_modified_bessel_k0>("special_scaled_modified_bessel_k0",
                                                           bessel_k<0, true>);
  arithmetic<structured_special_scaled_modified_bessel_k1>("special_scaled_modified_bessel_k1",
                                                           bessel_k<1, true>);
  arithmetic<structured_special_airy_ai>("special_airy_ai", airy);
  arithmetic<structured_special_spherical_bessel_j0>("special_spherical_bessel_j0", [](V x) {
    return where(x == 0, 1, where(isinf(x), 0, sin(x) / x));
  });
});

}  // namespace
}  // namespace tpu::ops
