// Functions of one number.
#include <ATen/Dispatch.h>
#include <ATen/ops/bitwise_not_meta.h>
#include <ATen/ops/ceil_meta.h>
#include <ATen/ops/cos_meta.h>
#include <ATen/ops/erf_meta.h>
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
#include <ATen/ops/sin_meta.h>
#include <ATen/ops/sqrt_meta.h>
#include <ATen/ops/tan_meta.h>
#include <ATen/ops/tanh_meta.h>
#include <ATen/ops/trunc_meta.h>

#include <numbers>

#include "ops/common.h"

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

Value trunc(V x) { return where(x < 0, ceil(x), floor(x)); }

template <Value (*kRound)(V)>
Value unless_whole(V x) {
  return is(x.dtype(), kInteger) ? x : kRound(x);
}

Value sign(V x) {
  if (x.dtype() == DType::Bool) return x;
  if (is(x.dtype(), kComplex)) return where(x == 0, x, x / convert(abs(x), x.dtype()));
  return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
}

Value nan_to_num(Call& call, V x, std::optional<double> nan, std::optional<double> positive,
                 std::optional<double> negative) {
  if (is(x.dtype(), kBitwise)) return x;
  require_kind(x.dtype(), kFloat);
  double largest = 0;
  AT_DISPATCH_FLOATING_TYPES_AND2(c10::kHalf, c10::kBFloat16, call.output().scalar_type(),
                                  "nan_to_num",
                                  [&] { largest = std::numeric_limits<scalar_t>::max(); });
  const Value finite =
      where(x == highest(x.dtype()), like(x, positive.value_or(largest)),
            where(x == lowest(x.dtype()), like(x, negative.value_or(-largest)), x));
  return where(isnan(x), like(x, nan.value_or(0)), finite);
}

const OpFamily kUnary([] {
  pointwise<structured_neg>("neg", [](V x) { return -x; });
  pointwise<structured_bitwise_not>("bitwise_not", [](V x) { return ~x; });
  pointwise<structured_sign>("sign", sign);
  pointwise<structured_sgn>("sgn", sign);
  structured<Magnitude>("abs", [](V x) { return abs(x); });
  pointwise<SameDtype>("nan_to_num", nan_to_num);
  pointwise<SameDtype>("conj_physical.out", [](V x) { return conj(x); });

  pointwise<Predicate>("isnan", [](V x) { return isnan(x); });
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
  arithmetic<structured_trunc>("trunc", unless_whole<trunc>);
  arithmetic<structured_frac>("frac", [](V x) { return x - trunc(x); });

  arithmetic<structured_reciprocal>("reciprocal", [](V x) { return 1 / x; });
  arithmetic<structured_sqrt>("sqrt", [](V x) { return sqrt(x); });
  arithmetic<structured_rsqrt>("rsqrt", [](V x) { return rsqrt(x); });
  arithmetic<structured_exp>("exp", [](V x) { return exp(x); });
  arithmetic<structured_exp2>("exp2", [](V x) { return pow(2, x); });
  arithmetic<structured_expm1>("expm1", [](V x) { return expm1(x); });
  arithmetic<structured_log>("log", [](V x) { return log(x); });
  arithmetic<structured_log2>("log2", [](V x) { return log(x) / std::numbers::ln2; });
  arithmetic<structured_log10>("log10", [](V x) { return log(x) / std::numbers::ln10; });
  arithmetic<structured_log1p>("log1p", [](V x) { return log1p(x); });
  arithmetic<structured_sin>("sin", [](V x) { return sin(x); });
  arithmetic<structured_cos>("cos", [](V x) { return cos(x); });
  arithmetic<structured_tan>("tan", [](V x) { return tan(x); });
  arithmetic<structured_tanh>("tanh", [](V x) { return tanh(x); });
  arithmetic<structured_sigmoid>("sigmoid", [](V x) { return sigmoid(x); });
  arithmetic<structured_erf>("erf", [](V x) { return erf(x); });
  arithmetic<structured_erfinv>("erfinv", [](V x) { return erfinv(x); });
});

}  // namespace
}  // namespace tpu::ops
