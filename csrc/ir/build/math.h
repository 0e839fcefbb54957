// Notation over ir/build/builder.h, so that lowerings read as mathematics. A C++ number next to a
// value becomes a constant of that value's dtype.
#pragma once

#include "ir/build/builder.h"

namespace tpu::ir {

#define TPU_UNARY(name, op) \
  inline Value name(const Value& x) { return unary(Op::op, x); }

#define TPU_BINARY(name, expression)                                                      \
  inline Value name(const Value& a, const Value& b) { return expression; }                \
  inline Value name(const Value& a, double b) { return name(a, constant(b, a.dtype())); } \
  inline Value name(double a, const Value& b) { return name(constant(a, b.dtype()), b); }

TPU_UNARY(operator-, Neg)
TPU_UNARY(operator~, Not)
TPU_UNARY(exp, Exp)
TPU_UNARY(expm1, Expm1)
TPU_UNARY(log, Log)
TPU_UNARY(log1p, Log1p)
TPU_UNARY(sqrt, Sqrt)
TPU_UNARY(rsqrt, Rsqrt)
TPU_UNARY(sin, Sin)
TPU_UNARY(cos, Cos)
TPU_UNARY(tan, Tan)
TPU_UNARY(tanh, Tanh)
TPU_UNARY(sinh, Sinh)
TPU_UNARY(cosh, Cosh)
TPU_UNARY(lgamma, Lgamma)
TPU_UNARY(erf, Erf)
TPU_UNARY(erfc, Erfc)
TPU_UNARY(erfinv, ErfInv)
TPU_UNARY(floor, Floor)
TPU_UNARY(ceil, Ceil)
TPU_UNARY(round, Round)
TPU_UNARY(real, Real)
TPU_UNARY(imag, Imag)

TPU_BINARY(operator+, binary(Op::Add, a, b))
TPU_BINARY(operator-, binary(Op::Sub, a, b))
TPU_BINARY(operator*, binary(Op::Mul, a, b))
TPU_BINARY(operator/, binary(Op::Div, a, b))
TPU_BINARY(operator%, binary(Op::Rem, a, b))
TPU_BINARY(operator&, binary(Op::And, a, b))
TPU_BINARY(operator|, binary(Op::Or, a, b))
TPU_BINARY(operator^, binary(Op::Xor, a, b))
TPU_BINARY(operator<<, binary(Op::ShiftLeft, a, b))
TPU_BINARY(operator>>, binary(is(a.dtype(), kSigned) ? Op::ShiftSigned : Op::ShiftRight, a, b))
TPU_BINARY(operator==, binary(Op::Equal, a, b))
TPU_BINARY(operator!=, binary(Op::NotEqual, a, b))
TPU_BINARY(operator<, binary(Op::Less, a, b))
TPU_BINARY(operator<=, binary(Op::LessEqual, a, b))
TPU_BINARY(operator>, binary(Op::Less, b, a))
TPU_BINARY(operator>=, binary(Op::LessEqual, b, a))
TPU_BINARY(pow, binary(Op::Pow, a, b))
TPU_BINARY(atan2, binary(Op::Atan2, a, b))
TPU_BINARY(maximum, binary(Op::Max, a, b))
TPU_BINARY(minimum, binary(Op::Min, a, b))
TPU_BINARY(complex, binary(Op::Complex, a, b))

#undef TPU_UNARY
#undef TPU_BINARY

inline Value where(const Value& condition, const Value& a, double b) {
  return where(condition, a, constant(b, a.dtype()));
}
inline Value where(const Value& condition, double a, const Value& b) {
  return where(condition, constant(a, b.dtype()), b);
}

inline Value abs(const Value& x) { return is(x.dtype(), kUnsigned) ? x : unary(Op::Abs, x); }
inline Value conj(const Value& x) {
  if (x.dtype() == DType::C32) return convert(conj(widen(x)), DType::C32);
  return is(x.dtype(), kComplex) ? complex(real(x), -imag(x)) : x;
}
inline Value isnan(const Value& x) { return x != x; }  // NOLINT(misc-redundant-expression)
inline Value isinf(const Value& x) { return abs(x) == highest(real_dtype(x.dtype())); }
inline Value isfinite(const Value& x) { return abs(x) < highest(real_dtype(x.dtype())); }
inline Value real_part(const Value& x) { return convert(x, real_dtype(x.dtype())); }
inline Value abs_squared(const Value& x) {
  return is(x.dtype(), kComplex) ? real(x) * real(x) + imag(x) * imag(x) : x * x;
}
inline Value trunc(const Value& x) { return where(x < 0, ceil(x), floor(x)); }
inline Value clamp(const Value& x, const Value& low, const Value& high) {
  return minimum(maximum(x, low), high);
}
inline Value clamp(const Value& x, double low, double high) {
  return minimum(maximum(x, low), high);
}
// Of a complex number, its direction.
inline Value sign(const Value& x) {
  if (x.dtype() == DType::Bool) return x;
  if (!is(x.dtype(), kComplex)) return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
  return where(x == 0, x, complex(real(x) / abs(x), imag(x) / abs(x)));
}
inline Value sigmoid(const Value& x) { return 1 / (1 + exp(-x)); }

inline Value flatten(const Value& x) { return reshape(x, {x.numel()}); }
inline Value squeeze(const Value& x, int64_t axis) {
  return reshape(x, remove_axes(x.shape(), {axis}));
}
inline Dims other_axes(const Value& x, const Dims& axes) {
  return remove_axes(all_axes(x.rank()), axes);
}

inline Value sum(const Value& x, const Dims& axes) { return reduce(Op::Add, x, axes); }
inline Value amax(const Value& x, const Dims& axes) { return reduce(Op::Max, x, axes); }
inline Value amin(const Value& x, const Dims& axes) { return reduce(Op::Min, x, axes); }
inline Value sum(const Value& x) { return sum(x, all_axes(x.rank())); }
inline Value amax(const Value& x) { return amax(x, all_axes(x.rank())); }
inline Value amin(const Value& x) { return amin(x, all_axes(x.rank())); }

// The number of elements along `axes`. It is a run-time scalar, as sizes may change.
inline Value count(const Value& x, const Dims& axes) {
  return integer_scalar(product(select_axes(x.shape(), axes)), x.dtype());
}
inline Value mean(const Value& x, const Dims& axes) { return sum(x, axes) / count(x, axes); }

// Broadcasts the result of a reduction of `x` over `axes` back to the shape of `x`.
inline Value unreduce(const Value& reduced, const Value& x, const Dims& axes) {
  return broadcast(reduced, x.shape(), other_axes(x, axes));
}

}  // namespace tpu::ir
