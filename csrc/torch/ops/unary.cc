// Functions of one number.

#include <ATen/ops/acos_meta.h>
#include <ATen/ops/acosh_meta.h>
#include <ATen/ops/asin_meta.h>
#include <ATen/ops/asinh_meta.h>
#include <ATen/ops/atan_meta.h>
#include <ATen/ops/atanh_meta.h>
#include <ATen/ops/bitwise_not_meta.h>
#include <ATen/ops/ceil_meta.h>
#include <ATen/ops/cos_meta.h>
#include <ATen/ops/cosh_meta.h>
#include <ATen/ops/erf_meta.h>
#include <ATen/ops/erfc_meta.h>
#include <ATen/ops/erfinv_meta.h>
#include <ATen/ops/exp2_meta.h>
#include <ATen/ops/exp_meta.h>
#include <ATen/ops/expm1_meta.h>
#include <ATen/ops/floor_meta.h>
#include <ATen/ops/frac_meta.h>
#include <ATen/ops/isneginf_meta.h>
#include <ATen/ops/isposinf_meta.h>
#include <ATen/ops/log10_meta.h>
#include <ATen/ops/log1p_meta.h>
#include <ATen/ops/log2_meta.h>
#include <ATen/ops/log_meta.h>
#include <ATen/ops/neg_meta.h>
#include <ATen/ops/reciprocal_meta.h>
#include <ATen/ops/round_meta.h>
#include <ATen/ops/rsqrt_meta.h>
#include <ATen/ops/sgn_meta.h>
#include <ATen/ops/sigmoid_meta.h>
#include <ATen/ops/sign_meta.h>
#include <ATen/ops/signbit_meta.h>
#include <ATen/ops/sin_meta.h>
#include <ATen/ops/sinc_meta.h>
#include <ATen/ops/sinh_meta.h>
#include <ATen/ops/sqrt_meta.h>
#include <ATen/ops/tan_meta.h>
#include <ATen/ops/tanh_meta.h>
#include <ATen/ops/trunc_meta.h>
#include <cmath>
#include <numbers>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

struct Magnitude : at::TensorIteratorBase {
  void meta(const Tensor& self) {
    TORCH_CHECK(!self.is_complex() || !maybe_get_output().is_same(self),
                "In-place abs is not supported for complex tensors.");
    at::TensorIteratorConfig config;
    config.add_output(maybe_get_output())
        .add_const_input(self)
        .check_all_same_dtype(!self.is_complex());
    if (self.is_complex())
      config.declare_static_dtype_and_device(c10::toRealValueType(self.scalar_type()),
                                             self.device());
    build(config);
  }
};

template <Value (*kRound)(V)>
Value unless_whole(V x) {
  return is(x.dtype(), kInteger) ? x : kRound(x);
}

template <Op kOp>
Value primitive(V x) {
  return unary(kOp, x);
}

// Applies `function` to a real number, or to both parts of a complex one.
template <class Function>
Value by_parts(V x, const Function& function) {
  return is(x.dtype(), kComplex) ? complex(function(real(x)), function(imag(x))) : function(x);
}

Value nan_to_num(Call& call, V self, std::optional<double> nan, std::optional<double> positive,
                 std::optional<double> negative) {
  if (is(self.dtype(), kBitwise)) return self;
  const double limit = largest(call.dtype());
  return by_parts(self, [&](V x) {
    const Value finite =
        where(x == highest(x.dtype()), like(x, positive.value_or(limit)),
              where(x == lowest(x.dtype()), like(x, negative.value_or(-limit)), x));
    return where(isnan(x), like(x, nan.value_or(0)), finite);
  });
}

Value round_decimals(V x, int64_t decimals) {
  require_kind(x.dtype(), kFloat);
  const Value unit = like(x, std::pow(10.0, std::abs(decimals)));
  return decimals < 0 ? round(x / unit) * unit : round(x * unit) / unit;
}

Values frexp(Call& call, const Tensor& self) {
  TORCH_CHECK(self.is_floating_point(), "torch.frexp() only supports floating-point dtypes");
  if (call.output().defined()) {
    TORCH_CHECK(call.output().dtype() == self.dtype(),
                "torch.frexp() expects mantissa to have dtype ", self.dtype(), " but got ",
                call.output().dtype());
    TORCH_CHECK(call.dtype(1) == DType::S32,
                "torch.frexp() expects exponent to have int dtype but got ",
                call.output(1).dtype());
  }
  call.define_output_like(self);
  call.define_output(1, self.sizes(), call.output().strides(), c10::kInt);
  const Value x = widen(read(self));
  const bool is_double = x.dtype() == DType::F64;
  const double fraction_bits = is_double ? 52 : 23, bias = is_double ? 1022 : 126;
  const Value bits = bitcast(x, signed_dtype(width(x.dtype())));
  const Value exponent =
      where((x == 0) | ~isfinite(x), 0, ((bits >> fraction_bits) & (2 * bias + 3)) - bias);
  return {bitcast(bits - (exponent << fraction_bits), x.dtype()), exponent};
}

Value hyperbolic_sine(V z) {
  if (!is(z.dtype(), kComplex)) return sinh(z);
  return complex(sinh(real(z)) * cos(imag(z)), cosh(real(z)) * sin(imag(z)));
}

Value hyperbolic_cosine(V z) {
  if (!is(z.dtype(), kComplex)) return cosh(z);
  return complex(cosh(real(z)) * cos(imag(z)), sinh(real(z)) * sin(imag(z)));
}

// XLA's is a few units of the last place off in the tails, which its derivative magnifies. A step
// of Newton's method mends that.
Value inverse_erf(V x) {
  const Value y = erfinv(x), size = abs(y);
  const Value step = (erfc(size) - (1 - abs(x))) * exp(y * y) / (2 * std::numbers::inv_sqrtpi);
  return where((size > 1) & isfinite(y), y + sign(y) * step, y);
}

Value angle(const Tensor& self) {
  if (self.is_complex()) return atan2(imag(read(self)), real(read(self)));
  const Value x =
      read(self, self.is_floating_point() ? dtype_of(self)
                                          : to_dtype(c10::get_default_dtype_as_scalartype()));
  return where(isnan(x), x, convert(x < 0, x.dtype()) * std::numbers::pi);
}

const OpFamily kUnary([] {
  pointwise<structured_neg>("neg", [](V x) { return -x; });
  pointwise<structured_bitwise_not>("bitwise_not", [](V x) { return ~x; });
  pointwise<structured_sign>("sign", sign);
  arithmetic<structured_sgn>("sgn", sign);
  structured<Magnitude>("abs", ir::abs);
  pointwise<SameDtype>("nan_to_num", nan_to_num);
  pointwise<SameDtype>("conj_physical.out", ir::conj);
  pointwise<SameDtype>("conj_physical_", ir::conj);

  lower("angle", angle);
  lower("frexp.Tensor_out", frexp);

  pointwise<structured_signbit>("signbit", ops::signbit);
  pointwise<Predicate>("isnan", ir::isnan);
  pointwise<Predicate>("logical_not", [](V x) { return x == 0; });
  pointwise<structured_isposinf>("isposinf", [](V x) {
    return is(x.dtype(), kFloat) ? x == highest(x.dtype()) : constant(0, DType::Bool);
  });
  pointwise<structured_isneginf>("isneginf", [](V x) {
    return is(x.dtype(), kFloat) ? x == lowest(x.dtype()) : constant(0, DType::Bool);
  });

  arithmetic<structured_floor>("floor", unless_whole<floor>);
  arithmetic<structured_ceil>("ceil", unless_whole<ceil>);
  arithmetic<structured_round>("round", unless_whole<round>);
  arithmetic<structured_round_decimals>("round.decimals", round_decimals);
  arithmetic<structured_trunc>("trunc", unless_whole<trunc>);
  arithmetic<structured_frac>("frac", [](V x) { return x - trunc(x); });

  arithmetic<structured_reciprocal>("reciprocal", [](V x) { return 1 / x; });
  arithmetic<structured_sqrt>("sqrt", ir::sqrt);
  arithmetic<structured_rsqrt>("rsqrt", ir::rsqrt);
  arithmetic<structured_exp>("exp", ir::exp);
  arithmetic<structured_exp2>("exp2", [](V x) { return pow(2, x); });
  arithmetic<structured_expm1>("expm1", ir::expm1);
  arithmetic<structured_log>("log", ir::log);
  arithmetic<structured_log2>("log2", [](V x) { return log(x) / std::numbers::ln2; });
  arithmetic<structured_log10>("log10", [](V x) { return log(x) / std::numbers::ln10; });
  arithmetic<structured_log1p>("log1p", ir::log1p);
  arithmetic<structured_sin>("sin", ir::sin);
  arithmetic<structured_cos>("cos", ir::cos);
  arithmetic<structured_tan>("tan", ir::tan);
  arithmetic<structured_tanh>("tanh", ir::tanh);
  arithmetic<structured_sigmoid>("sigmoid", ir::sigmoid);
  arithmetic<structured_erf>("erf", ir::erf);
  arithmetic<structured_erfinv>("erfinv", inverse_erf);
  arithmetic<structured_erfc>("erfc", ir::erfc);
  arithmetic<structured_sinh>("sinh", hyperbolic_sine);
  arithmetic<structured_cosh>("cosh", hyperbolic_cosine);
  arithmetic<structured_asin>("asin", primitive<Op::Asin>);
  arithmetic<structured_acos>("acos", primitive<Op::Acos>);
  arithmetic<structured_atan>("atan", primitive<Op::Atan>);
  arithmetic<structured_asinh>("asinh", primitive<Op::Asinh>);
  arithmetic<structured_acosh>("acosh", primitive<Op::Acosh>);
  arithmetic<structured_atanh>("atanh", primitive<Op::Atanh>);
  arithmetic<structured_sinc>("sinc", [](V x) {
    return where(x == 0, 1, sin(std::numbers::pi * x) / (std::numbers::pi * x));
  });
});

}  // namespace
}  // namespace tpu::ops
