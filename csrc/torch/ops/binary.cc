// Arithmetic on two or three tensors.
#include <ATen/ScalarOps.h>
#include <ATen/ops/add_meta.h>
#include <ATen/ops/addcdiv_meta.h>
#include <ATen/ops/addcmul_meta.h>
#include <ATen/ops/atan2_meta.h>
#include <ATen/ops/bitwise_and_meta.h>
#include <ATen/ops/bitwise_left_shift_meta.h>
#include <ATen/ops/bitwise_or_meta.h>
#include <ATen/ops/bitwise_right_shift_meta.h>
#include <ATen/ops/bitwise_xor_meta.h>
#include <ATen/ops/copysign_meta.h>
#include <ATen/ops/div_meta.h>
#include <ATen/ops/fmod_meta.h>
#include <ATen/ops/gcd_meta.h>
#include <ATen/ops/hypot_meta.h>
#include <ATen/ops/lcm_meta.h>
#include <ATen/ops/lerp_meta.h>
#include <ATen/ops/logaddexp2_meta.h>
#include <ATen/ops/logaddexp_meta.h>
#include <ATen/ops/mul_meta.h>
#include <ATen/ops/nextafter_meta.h>
#include <ATen/ops/pow_meta.h>
#include <ATen/ops/remainder_meta.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/special_xlog1py_meta.h>
#include <ATen/ops/sub_meta.h>
#include <ATen/ops/xlogy_meta.h>

#include <numbers>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

const Value& through(Op op, V x) { return x->op == op ? x->operands[0] : x; }

// The gradient of a slice is zeros but for that slice, and a loop over a tensor's rows adds up one
// for each. Adding only the slice keeps that linear in the count of rows.
Value add(V a, V b) {
  const Value &sum = through(Op::Convert, a),
              &sparse = through(Op::Reshape, through(Op::Convert, b));
  if (sparse->op != Op::Update || a.shape() != b.shape() || sum.dtype() != sparse.dtype() ||
      wide(sum.dtype()) != a.dtype())
    return a + b;
  const Value &rest = through(Op::Convert, through(Op::Broadcast, sparse->operands[0])),
              &part = sparse->operands[1];
  if (rest->op != Op::Constant || rest->as<attr::Literal>().bits != 0) return a + b;
  const Dims& start = sparse->as<attr::Offsets>().start;
  const Value whole = reshape(sum, sparse.shape());
  const Value added = widen(slice(whole, start, part.shape())) + widen(part);
  return reshape(update(whole, convert(added, sum.dtype()), start), a.shape());
}

Value checked_divisor(V b) {
  check(b == 0, {Violation::DivisionByZero});
  return b;
}

// The remainder with the sign of `a`, as in C.
Value fmod(V a, V b) { return a % (is(a.dtype(), kInteger) ? checked_divisor(b) : b); }

// Whether rounding a quotient towards zero left it one above its floor.
Value rounded_up(V rest, V b) { return (rest != 0) & ((rest < 0) != (b < 0)); }

Value remainder(V a, V b) {
  const Value rest = fmod(a, b);
  return where(rounded_up(rest, b), rest + b, rest);
}

Value floor_divide(V a, V b) {
  const Value rest = fmod(a, b);
  const Value quotient = (a - rest) / b - convert(rounded_up(rest, b), a.dtype());
  return is(a.dtype(), kInteger) ? quotient : where(b == 0, a / b, round(quotient));
}

Value divide(Call& call, V a, V b, std::optional<std::string_view> rounding) {
  if (!rounding) return a / b;
  if (rounding == "floor") return floor_divide(a, b);
  if (is(a.dtype(), kInteger)) return a / checked_divisor(b);
  // The CPU rounds a narrow quotient before it truncates.
  return trunc(widen(convert(a / b, call.dtype())));
}

Value power(V base, V exponent) {
  if (is(base.dtype(), kInexact)) return pow(base, exponent);
  // By squaring. XLA's own gives up on exponents of 64 and more.
  const Dims shape = broadcast_shapes(base.shape(), exponent.shape());
  const Values start{broadcast_to(constant(1, base.dtype()), shape), base,
                     where(exponent < 0, exponent & 1, exponent)};
  const Value result = while_loop(
      start, [](const Values& now) { return amax(now[2] != 0); },
      [](const Values& now) {
        return Values{where((now[2] & 1) != 0, now[0] * now[1], now[0]), now[1] * now[1],
                      now[2] >> 1};
      })[0];
  return where((exponent < 0) & (abs(base) != 1), 0, result);
}

// These exponents choose an algorithm, so they are part of the program.
Value power_of_number(V x, const Scalar& exponent) {
  const Scalar plain = exponent.isBoolean() ? Scalar(exponent.toLong()) : exponent;
  if (plain.equal(0)) return constant(1, x.dtype());
  if (plain.equal(1)) return x;
  if (plain.equal(2)) return x * x;
  if (plain.equal(3)) return x * x * x;
  if (plain.equal(0.5)) return sqrt(x);
  if (plain.equal(-0.5)) return rsqrt(x);
  if (plain.equal(-1)) return 1 / x;
  if (plain.equal(-2)) return 1 / (x * x);
  return power(x, like(x, exponent));
}

Value lerp(V start, V end, V weight) {
  // Each half is exact at its own end.
  const Value is_early = abs(weight) < 0.5;
  return where(is_early, start, end) + where(is_early, weight, weight - 1) * (end - start);
}

Value shift_left(V a, V b) { return a << b; }
Value shift_right(V a, V b) { return a >> b; }

Value gcd(V a, V b) {
  require_kind(a.dtype(), kInteger);
  const Dims shape = broadcast_shapes(a.shape(), b.shape());
  return while_loop(
      {broadcast_to(abs(a), shape), broadcast_to(abs(b), shape)},
      [](const Values& pair) { return amax(pair[1] != 0); },
      [](const Values& pair) {
        const Value done = pair[1] == 0;
        return Values{where(done, pair[0], pair[1]), where(done, 0, pair[0] % pair[1])};
      })[0];
}

// Floats of one sign are ordered as their bits are.
Value next_after(V from, V to) {
  require_kind(from.dtype(), kFloat);
  const DType whole = signed_dtype(width(from.dtype()));
  const Value bits = bitcast(from, whole), goal = bitcast(to, whole);
  const Value size = bits & highest(whole), goal_size = goal & highest(whole);
  const Value shrinks = (size > goal_size) | ((bits ^ goal) < 0);
  Value next = where(size == 0, (goal & lowest(whole)) | 1, where(shrinks, bits - 1, bits + 1));
  next = where((bits == goal) | ((size | goal_size) == 0), goal, next);
  return bitcast(where(isnan(from) | isnan(to), highest(whole), next), from.dtype());
}

Value log_add_exp2(V a, V b) {
  return where((a == b) & isinf(a), a,
               maximum(a, b) + log1p(pow(2, -abs(a - b))) / std::numbers::ln2);
}

Value make_complex(const Call& call, V real, V imag) {
  const c10::ScalarType part = to_scalar_type(real.dtype()), other = to_scalar_type(imag.dtype());
  TORCH_CHECK(part == c10::kHalf || part == c10::kFloat || part == c10::kDouble, current_origin(),
              ": Expected both inputs to be Half, Float or Double tensors but got ", part, " and ",
              other);
  TORCH_CHECK(part == other, current_origin(), ": Expected object of scalar type ", part,
              " but got scalar type ", other, " for second argument");
  TORCH_CHECK(call.output().scalar_type() == c10::toComplexType(part), current_origin(),
              ": Expected object of scalar type ", c10::toComplexType(part),
              " but got scalar type ", call.output().scalar_type(), " for argument 'out'");
  return convert(complex(widen(real), widen(imag)), call.dtype());
}

const OpFamily kBinary([] {
  arithmetic<structured_add_Tensor>(
      "add.Tensor", [](V a, V b, const Scalar& alpha) { return add(a, scaled(b, alpha)); });
  arithmetic<structured_sub_Tensor>(
      "sub.Tensor", [](V a, V b, const Scalar& alpha) { return a - scaled(b, alpha); });
  lower("rsub.Tensor",
        [](const Tensor& a, const Tensor& b, const Scalar& alpha) { return b.sub(a, alpha); });
  arithmetic<structured_mul_Tensor>("mul.Tensor", [](V a, V b) { return a * b; });
  arithmetic<structured_div_Tensor>("div.Tensor", [](V a, V b) { return a / b; });
  arithmetic<structured_div_Tensor_mode>("div.Tensor_mode", divide);
  arithmetic<Promoted>("floor_divide", floor_divide);
  arithmetic<structured_remainder_Tensor>("remainder.Tensor", remainder);
  arithmetic<structured_fmod_Tensor>("fmod.Tensor", fmod);
  arithmetic<structured_atan2>("atan2", [](V a, V b) { return atan2(a, b); });
  arithmetic<structured_xlogy_Tensor>(
      "xlogy.Tensor", [](V x, V y) { return where((x == 0) & ~isnan(y), 0, x * log(y)); });

  arithmetic<structured_special_xlog1py>(
      "special_xlog1py", [](V x, V y) { return where((x == 0) & ~isnan(y), 0, x * log1p(y)); });
  lower("remainder.Scalar_Tensor", [](const Scalar& a, const Tensor& b) {
    return at::native::wrapped_scalar_tensor(a).remainder(b);
  });
  arithmetic<structured_hypot>("hypot", [](V a, V b) {
    return where(isinf(a) | isinf(b), highest(a.dtype()), abs(complex(a, b)));
  });
  arithmetic<structured_copysign_Tensor>(
      "copysign.Tensor", [](V a, V b) { return where(ops::signbit(b), -abs(a), abs(a)); });
  pointwise<structured_nextafter>("nextafter", next_after);
  arithmetic<structured_logaddexp>("logaddexp",
                                   [](V a, V b) { return combine(Op::LogAddExp, a, b); });
  arithmetic<structured_logaddexp2>("logaddexp2", log_add_exp2);
  pointwise<structured_gcd>("gcd", gcd);
  pointwise<structured_lcm>("lcm",
                            [](V a, V b) { return where(a == 0, 0, abs(a / gcd(a, b) * b)); });
  lower("complex.out", [](Call& call, V real, V imag) { return make_complex(call, real, imag); });
  lower("polar.out", [](Call& call, V radius, V angle) {
    const Value parts = widen(make_complex(call, radius, angle));
    const Value length = real(parts), turn = imag(parts);
    return convert(complex(length * cos(turn), length * sin(turn)), call.dtype());
  });

  arithmetic<structured_pow_Tensor_Tensor>("pow.Tensor_Tensor", power);
  arithmetic<structured_pow_Tensor_Scalar>("pow.Tensor_Scalar", power_of_number);
  structured<structured_pow_Scalar>("pow.Scalar", [](const Scalar& base, const Tensor& exponent) {
    const DType dtype = wide(to_dtype(at::result_type(base, exponent)));
    return power(to_value(base, dtype), convert(read(exponent), dtype));
  });

  arithmetic<structured_addcmul>("addcmul",
                                 [](V x, V a, V b, V factor) { return x + factor * a * b; });
  arithmetic<structured_addcdiv>("addcdiv",
                                 [](V x, V a, V b, V factor) { return x + factor * a / b; });
  arithmetic<structured_lerp_Scalar>("lerp.Scalar", lerp);
  arithmetic<structured_lerp_Tensor>("lerp.Tensor", lerp);

  pointwise<structured_bitwise_and_Tensor>("bitwise_and.Tensor", [](V a, V b) { return a & b; });
  pointwise<structured_bitwise_or_Tensor>("bitwise_or.Tensor", [](V a, V b) { return a | b; });
  pointwise<structured_bitwise_xor_Tensor>("bitwise_xor.Tensor", [](V a, V b) { return a ^ b; });
  pointwise<structured_bitwise_left_shift_Tensor>("bitwise_left_shift.Tensor", shift_left);
  pointwise<structured_bitwise_right_shift_Tensor>("bitwise_right_shift.Tensor", shift_right);
  pointwise<Promoted>("__lshift__.Tensor", shift_left);
  pointwise<Promoted>("__rshift__.Tensor", shift_right);
  pointwise<Promoted>("__ilshift__.Tensor", shift_left);
  pointwise<Promoted>("__irshift__.Tensor", shift_right);
  pointwise<SameDtype>("__ilshift__.Scalar", shift_left);
  pointwise<SameDtype>("__irshift__.Scalar", shift_right);
  pointwise<SameDtype>("__lshift__.Scalar", shift_left);
  pointwise<SameDtype>("__rshift__.Scalar", shift_right);
});

}  // namespace
}  // namespace tpu::ops
