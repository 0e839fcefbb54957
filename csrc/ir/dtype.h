#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tpu::ir {

// Name, spelling in MLIR, bytes, kind, name in PJRT, name in PyTorch.
#define TPU_FOR_EACH_SCALAR_DTYPE(X)                                 \
  X(Bool, "i1", 1, Boolean, PRED, Bool)                              \
  X(S8, "i8", 1, Signed, S8, Char)                                   \
  X(S16, "i16", 2, Signed, S16, Short)                               \
  X(S32, "i32", 4, Signed, S32, Int)                                 \
  X(S64, "i64", 8, Signed, S64, Long)                                \
  X(U8, "ui8", 1, Unsigned, U8, Byte)                                \
  X(U16, "ui16", 2, Unsigned, U16, UInt16)                           \
  X(U32, "ui32", 4, Unsigned, U32, UInt32)                           \
  X(U64, "ui64", 8, Unsigned, U64, UInt64)                           \
  X(F16, "f16", 2, Float, F16, Half)                                 \
  X(BF16, "bf16", 2, Float, BF16, BFloat16)                          \
  X(F32, "f32", 4, Float, F32, Float)                                \
  X(F64, "f64", 8, Float, F64, Double)                               \
  X(C64, "complex<f32>", 8, Complex, C64, ComplexFloat)              \
  X(C128, "complex<f64>", 16, Complex, C128, ComplexDouble)          \
  X(F8E5M2, "f8E5M2", 1, Float, F8E5M2, Float8_e5m2)                 \
  X(F8E4M3FN, "f8E4M3FN", 1, Float, F8E4M3FN, Float8_e4m3fn)         \
  X(F8E5M2FNUZ, "f8E5M2FNUZ", 1, Float, F8E5M2FNUZ, Float8_e5m2fnuz) \
  X(F8E4M3FNUZ, "f8E4M3FNUZ", 1, Float, F8E4M3FNUZ, Float8_e4m3fnuz) \
  X(F8E8M0, "ui8", 1, Stored, U8, Float8_e8m0fnu)
// An element of these is a pair of numbers.
#define TPU_FOR_EACH_DTYPE(X)                       \
  TPU_FOR_EACH_SCALAR_DTYPE(X)                      \
  X(F4Pair, "ui8", 1, Stored, U8, Float4_e2m1fn_x2) \
  X(C32, "ui32", 4, Stored, U32, ComplexHalf)

enum class DType : uint8_t {
#define TPU_NAME(name, ...) name,
  TPU_FOR_EACH_DTYPE(TPU_NAME)
#undef TPU_NAME
};

// A set of kinds of dtype, one bit each.
using Kinds = uint8_t;
inline constexpr Kinds kBoolean = 1, kSigned = 2, kUnsigned = 4, kFloat = 8, kComplex = 16;
inline constexpr Kinds kInteger = kSigned | kUnsigned;
inline constexpr Kinds kInexact = kFloat | kComplex;
inline constexpr Kinds kBitwise = kBoolean | kInteger;
inline constexpr Kinds kOrdered = kBitwise | kFloat;
inline constexpr Kinds kNumber = kInteger | kInexact;
inline constexpr Kinds kArithmetic = kBoolean | kNumber;
// Formats that XLA lacks, and sees as bits. They are moved and converted.
inline constexpr Kinds kStored = 32;
inline constexpr Kinds kAnyKind = kArithmetic | kStored;

struct DTypeInfo {
  std::string_view mlir_name;
  std::string_view name;
  int64_t bytes;
  Kinds kind;
};

inline constexpr std::array kDTypes = {
#define TPU_INFO(name, mlir, bytes, kind, pjrt, torch) DTypeInfo{mlir, #torch, bytes, k##kind},
    TPU_FOR_EACH_DTYPE(TPU_INFO)
#undef TPU_INFO
};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }
constexpr int64_t width(DType dtype) { return info(dtype).bytes; }
constexpr bool is(DType dtype, Kinds kinds) { return (info(dtype).kind & kinds) != 0; }

// The dtype to compute in: narrow floats are widened, and rounded once at the end.
constexpr DType wide(DType dtype) {
  if (dtype == DType::C32) return DType::C64;
  return is(dtype, kFloat) && width(dtype) < 4 ? DType::F32 : dtype;
}

constexpr DType signed_dtype(int64_t bytes) {
  if (bytes <= 2) return bytes == 1 ? DType::S8 : DType::S16;
  return bytes == 4 ? DType::S32 : DType::S64;
}

constexpr DType real_dtype(DType dtype) {
  if (dtype == DType::C32) return DType::F16;
  if (!is(dtype, kComplex)) return dtype;
  return dtype == DType::C64 ? DType::F32 : DType::F64;
}

constexpr DType complex_dtype(DType dtype) {
  return real_dtype(dtype) == DType::F64 ? DType::C128 : DType::C64;
}

}  // namespace tpu::ir
