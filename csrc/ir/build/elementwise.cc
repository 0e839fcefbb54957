#include <bit>
#include <limits>

#include "ir/build/math.h"
#include "support/error.h"

namespace tpu::ir {
namespace {

Value literal(Op op, DType dtype, uint64_t bits) {
  return make(op, dtype, {}, {}, attr::Literal{bits});
}

// Numbers are kept in 32 or 64 bits, and the program converts them to narrower dtypes.
Value float_leaf(Op op, double value, DType dtype) {
  if (real_dtype(dtype) == DType::F64) {
    return convert(literal(op, DType::F64, std::bit_cast<uint64_t>(value)), dtype);
  }
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  return convert(literal(op, DType::F32, bits), dtype);
}

Value integer_leaf(Op op, int64_t value, DType dtype) {
  if (is(dtype, kStored) && value == 0)
    return bitcast(integer_leaf(op, 0, width(dtype) == 1 ? DType::U8 : DType::U32), dtype);
  if (is(dtype, kInexact | kStored)) return float_leaf(op, static_cast<double>(value), dtype);
  if (width(dtype) == 8) return literal(op, dtype, value);
  if (dtype == DType::Bool) value = value != 0 ? 1 : 0;
  const DType stored = dtype == DType::U32 ? dtype : DType::S32;
  return convert(literal(op, stored, static_cast<uint32_t>(value)), dtype);
}

Value leaf(Op op, double value, DType dtype) {
  if (is(dtype, kInexact) || (is(dtype, kStored) && value != 0))
    return float_leaf(op, value, dtype);
  if (dtype == DType::Bool) return integer_leaf(op, value != 0 ? 1 : 0, dtype);
  return integer_leaf(op, static_cast<int64_t>(value), dtype);
}

// Broadcasts the operands of an elementwise op against each other, but for those of rank 0.
Value elementwise(Op op, DType dtype, Values operands) {
  Dims shape = operands[0].shape();
  for (const Value& operand : operands) {
    if (operand.rank() > 0 && operand.shape() != shape) {
      shape = broadcast_shapes(shape, operand.shape());
    }
  }
  for (Value& operand : operands) {
    if (operand.rank() > 0 && operand.shape() != shape) operand = broadcast_to(operand, shape);
  }
  return make(op, dtype, std::move(shape), std::move(operands));
}

void require_same_dtype(Op op, const Value& a, const Value& b) {
  TPU_REQUIRE(a.dtype() == b.dtype(), info(op).name, " expected operands of one dtype, but got ",
              info(a.dtype()).name, " and ", info(b.dtype()).name);
}

// A float8_e8m0fnu is the exponent of a float32. Its least value is subnormal there, its last NaN.
Value from_exponent(const Value& x) {
  const Value exponent = convert(bitcast(x, DType::U8), DType::S32);
  return bitcast(exponent << 23 | convert((exponent == 0) | (exponent == 255), DType::S32) << 22,
                 DType::F32);
}

// Halves round up, but for that of the subnormal numbers.
Value to_exponent(const Value& x) {
  const Value size = bitcast(x, DType::S32) & INT32_MAX;
  const Value exponent = (minimum(size, 255 << 23) + (1 << 22)) >> 23;
  return bitcast(convert(where(size == 1 << 22, 0, exponent), DType::U8), DType::F8E8M0);
}

// A complex32 has its real part in the lower half.
Value from_halves(const Value& x) {
  const auto part = [](const Value& bits) {
    return widen(bitcast(convert(bits & 0xffff, DType::U16), DType::F16));
  };
  return complex(part(bitcast(x, DType::U32)), part(bitcast(x, DType::U32) >> 16));
}

Value to_halves(const Value& x) {
  const auto bits = [](const Value& part) {
    return convert(bitcast(convert(part, DType::F16), DType::U16), DType::U32);
  };
  return bitcast(bits(real(x)) | bits(imag(x)) << 16, DType::C32);
}

// What `op` means for booleans.
Op logical(Op op) {
  if (op == Op::Add || op == Op::Max) return Op::Or;
  return op == Op::Mul || op == Op::Min ? Op::And : op;
}

}  // namespace

void require_kind(DType dtype, Kinds kinds) {
  if (!is(dtype, kinds)) {
    throw Error(ErrorKind::NotImplemented, str("not implemented for '", info(dtype).name, "'"));
  }
}

Value constant(double value, DType dtype) { return leaf(Op::Constant, value, dtype); }
Value scalar(double value, DType dtype) { return leaf(Op::Scalar, value, dtype); }
Value integer_constant(int64_t value, DType dtype) {
  return integer_leaf(Op::Constant, value, dtype);
}
Value integer_scalar(int64_t value, DType dtype) { return integer_leaf(Op::Scalar, value, dtype); }

Value lowest(DType dtype) {
  if (is(dtype, kInexact)) return constant(-std::numeric_limits<double>::infinity(), dtype);
  if (!is(dtype, kSigned)) return integer_constant(0, dtype);
  return integer_constant(std::numeric_limits<int64_t>::min() >> (64 - 8 * width(dtype)), dtype);
}

Value highest(DType dtype) {
  if (is(dtype, kInexact)) return constant(std::numeric_limits<double>::infinity(), dtype);
  if (!is(dtype, kSigned)) return integer_constant(-1, dtype);
  return integer_constant(std::numeric_limits<int64_t>::max() >> (64 - 8 * width(dtype)), dtype);
}

Value zeros(const Dims& shape, DType dtype) { return broadcast_to(constant(0, dtype), shape); }

Value iota(const Dims& shape, int64_t axis, DType dtype) {
  TPU_REQUIRE(axis >= 0 && axis < shape.size(), "Iota has no axis ", axis, " in ", shape);
  const DType counter = index_dtype(shape[axis]);
  return broadcast(convert(make(Op::Iota, counter, {shape[axis]}), dtype), shape, {axis});
}

DType index_dtype(int64_t size) {
  // Half the range leaves room for padding.
  return size <= std::numeric_limits<int32_t>::max() / 2 ? DType::S32 : DType::S64;
}

Value unary(Op op, const Value& x) {
  if (x.dtype() == DType::C32) {
    const Value y = unary(op, widen(x));
    return convert(y, is(y.dtype(), kComplex) ? DType::C32 : DType::F16);
  }
  require_kind(x.dtype(), info(op).accepts);
  const bool to_real = op == Op::Abs || op == Op::Real || op == Op::Imag;
  return make(op, to_real ? real_dtype(x.dtype()) : x.dtype(), x.shape(), {x});
}

Value binary(Op op, const Value& a, const Value& b) {
  require_same_dtype(op, a, b);
  if (a.dtype() == DType::C32)
    return convert(binary(op, widen(a), widen(b)), is_comparison(op) ? DType::Bool : DType::C32);
  require_kind(a.dtype(), info(op).accepts);
  DType dtype = is_comparison(op) ? DType::Bool : a.dtype();
  if (op == Op::Complex) {
    TPU_REQUIRE(width(dtype) >= 4, "no complex dtype has parts of ", info(dtype).name);
    dtype = complex_dtype(dtype);
  }
  return elementwise(a.dtype() == DType::Bool ? logical(op) : op, dtype, {a, b});
}

Value where(const Value& condition, const Value& a, const Value& b) {
  require_kind(condition.dtype(), kBoolean);
  require_same_dtype(Op::Select, a, b);
  return elementwise(Op::Select, a.dtype(), {condition, a, b});
}

Value convert(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (x.dtype() == DType::F8E8M0) return convert(from_exponent(x), dtype);
  if (dtype == DType::F8E8M0) return to_exponent(convert(x, DType::F32));
  if (x.dtype() == DType::C32) return convert(from_halves(x), dtype);
  if (dtype == DType::C32) return to_halves(convert(x, DType::C64));
  for (const DType each : {x.dtype(), dtype}) require_kind(each, kArithmetic);
  if (dtype == DType::Bool) return x != 0;
  if (is(dtype, kComplex)) {
    const DType part = real_dtype(dtype);
    const bool has_imag = is(x.dtype(), kComplex);
    return complex(convert(x, part), has_imag ? convert(imag(x), part) : constant(0, part));
  }
  if (is(x.dtype(), kComplex)) return convert(real(x), dtype);
  // This format has no infinity. PyTorch gives its greatest number for one, and XLA NaN.
  if (dtype == DType::F8E4M3FN) {
    constexpr double kGreatest = 448;
    const Value real = convert(x, width(x.dtype()) == 8 ? DType::F64 : DType::F32);
    return make(Op::Convert, dtype, x.shape(), {clamp(real, -kGreatest, kGreatest)});
  }
  // XLA saturates where PyTorch wraps: -1.0 must become 255 as a uint8.
  if (is(x.dtype(), kFloat) && is(dtype, kInteger) && width(dtype) < 4) {
    return convert(convert(x, DType::S32), dtype);
  }
  return make(Op::Convert, dtype, x.shape(), {x});
}

Value bitcast(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  require_kind(x.dtype(), info(Op::Bitcast).accepts);
  require_kind(dtype, info(Op::Bitcast).accepts);
  Dims shape = x.shape();
  if (width(dtype) < width(x.dtype())) {
    shape.push_back(width(x.dtype()) / width(dtype));
  } else if (width(dtype) > width(x.dtype())) {
    TPU_REQUIRE(x.rank() > 0 && shape.back() * width(x.dtype()) == width(dtype),
                "Bitcast cannot make ", info(dtype).name, " from the last axis of ", shape);
    shape.pop_back();
  }
  return make(Op::Bitcast, dtype, std::move(shape), {x});
}

Value threefry(const Value& key0, const Value& key1, const Value& count0, const Value& count1) {
  Values words{key0, key1, count0, count1};
  for (const Value& word : words) {
    TPU_REQUIRE(word.dtype() == DType::U32, "Threefry expected UInt32, but got ",
                info(word.dtype()).name);
  }
  return elementwise(Op::Threefry, DType::U32, std::move(words));
}

}  // namespace tpu::ir
