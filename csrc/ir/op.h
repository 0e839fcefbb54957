#pragma once

#include <array>

#include "ir/dtype.h"

namespace tpu::ir {

// Name, spelling in MLIR, kinds of dtype accepted. An operand of rank 0 is broadcast implicitly.
#define TPU_FOR_EACH_ELEMENTWISE_OP(X)                        \
  X(Neg, "stablehlo.negate", kNumber)                         \
  X(Abs, "stablehlo.abs", kSigned | kInexact)                 \
  X(Not, "stablehlo.not", kBitwise)                           \
  X(Exp, "stablehlo.exponential", kInexact)                   \
  X(Expm1, "stablehlo.exponential_minus_one", kInexact)       \
  X(Log, "stablehlo.log", kInexact)                           \
  X(Log1p, "stablehlo.log_plus_one", kInexact)                \
  X(Sqrt, "stablehlo.sqrt", kInexact)                         \
  X(Rsqrt, "stablehlo.rsqrt", kInexact)                       \
  X(Sin, "stablehlo.sine", kInexact)                          \
  X(Cos, "stablehlo.cosine", kInexact)                        \
  X(Tan, "stablehlo.tan", kInexact)                           \
  X(Tanh, "stablehlo.tanh", kInexact)                         \
  X(Sinh, "chlo.sinh", kFloat)                                \
  X(Cosh, "chlo.cosh", kFloat)                                \
  X(Asin, "chlo.asin", kInexact)                              \
  X(Acos, "chlo.acos", kInexact)                              \
  X(Atan, "chlo.atan", kInexact)                              \
  X(Asinh, "chlo.asinh", kInexact)                            \
  X(Acosh, "chlo.acosh", kInexact)                            \
  X(Atanh, "chlo.atanh", kInexact)                            \
  X(Lgamma, "chlo.lgamma", kFloat)                            \
  X(Erfc, "chlo.erfc", kFloat)                                \
  X(Erf, "chlo.erf", kFloat)                                  \
  X(ErfInv, "chlo.erf_inv", kFloat)                           \
  X(Floor, "stablehlo.floor", kFloat)                         \
  X(Ceil, "stablehlo.ceil", kFloat)                           \
  X(Round, "stablehlo.round_nearest_even", kFloat)            \
  X(Real, "stablehlo.real", kComplex)                         \
  X(Imag, "stablehlo.imag", kComplex)                         \
  X(Convert, "stablehlo.convert", kAnyKind)                   \
  X(Add, "stablehlo.add", kArithmetic)                        \
  X(Sub, "stablehlo.subtract", kNumber)                       \
  X(Mul, "stablehlo.multiply", kArithmetic)                   \
  X(Div, "stablehlo.divide", kNumber)                         \
  X(Rem, "stablehlo.remainder", kInteger | kFloat)            \
  X(Pow, "stablehlo.power", kNumber)                          \
  X(Atan2, "stablehlo.atan2", kFloat)                         \
  X(Max, "stablehlo.maximum", kOrdered)                       \
  X(Min, "stablehlo.minimum", kOrdered)                       \
  X(And, "stablehlo.and", kBitwise)                           \
  X(Or, "stablehlo.or", kBitwise)                             \
  X(Xor, "stablehlo.xor", kBitwise)                           \
  X(ShiftLeft, "stablehlo.shift_left", kInteger)              \
  X(ShiftRight, "stablehlo.shift_right_logical", kInteger)    \
  X(ShiftSigned, "stablehlo.shift_right_arithmetic", kSigned) \
  X(Complex, "stablehlo.complex", kFloat)                     \
  X(Equal, "stablehlo.compare", kAnyKind)                     \
  X(NotEqual, "stablehlo.compare", kAnyKind)                  \
  X(Less, "stablehlo.compare", kOrdered)                      \
  X(LessEqual, "stablehlo.compare", kOrdered)                 \
  X(Select, "stablehlo.select", kAnyKind)                     \
  X(Threefry, "", kUnsigned)

// The operands of these are described by their builders, in ir/build/.
#define TPU_FOR_EACH_OTHER_OP(X)                                       \
  X(Data, "", kAnyKind)                                                \
  X(Parameter, "", kAnyKind)                                           \
  X(Scalar, "", kAnyKind)                                              \
  X(Constant, "stablehlo.constant", kAnyKind)                          \
  X(Iota, "stablehlo.iota", kInteger)                                  \
  X(Bitcast, "stablehlo.bitcast_convert", kInteger | kFloat | kStored) \
  X(Reshape, "stablehlo.reshape", kAnyKind)                            \
  X(Transpose, "stablehlo.transpose", kAnyKind)                        \
  X(Broadcast, "stablehlo.broadcast_in_dim", kAnyKind)                 \
  X(Slice, "stablehlo.slice", kAnyKind)                                \
  X(Update, "", kAnyKind)                                              \
  X(DynamicSlice, "stablehlo.dynamic_slice", kAnyKind)                 \
  X(DynamicUpdate, "stablehlo.dynamic_update_slice", kAnyKind)         \
  X(Concat, "stablehlo.concatenate", kAnyKind)                         \
  X(Reverse, "stablehlo.reverse", kAnyKind)                            \
  X(Reduce, "stablehlo.reduce", kAnyKind)                              \
  X(Scan, "stablehlo.reduce_window", kAnyKind)                         \
  X(Sort, "stablehlo.sort", kOrdered)                                  \
  X(Matmul, "stablehlo.dot_general", kNumber)                          \
  X(Gather, "stablehlo.gather", kAnyKind)                              \
  X(Scatter, "stablehlo.scatter", kAnyKind)                            \
  X(Convolve, "stablehlo.convolution", kFloat)                         \
  X(Pool, "stablehlo.reduce_window", kOrdered)                         \
  X(ArgPool, "stablehlo.reduce_window", kOrdered)                      \
  X(Fft, "stablehlo.fft", kInexact)                                    \
  X(Linalg, "", kInexact)                                              \
  X(LogAddExp, "", kInexact)                                           \
  X(Loop, "stablehlo.while", kAnyKind)                                 \
  X(Branch, "stablehlo.if", kAnyKind)                                  \
  X(Tuple, "", kAnyKind)                                               \
  X(Call, "func.call", kAnyKind)                                       \
  X(Result, "", kAnyKind)                                              \
  X(RaggedMatmul, "chlo.ragged_dot", kFloat)                           \
  X(Collective, "", kAnyKind)                                          \
  X(Attention, "", kFloat)                                             \
  X(PagedAttention, "", kFloat)                                        \
  X(PackedMatmul, "", kFloat)                                          \
  X(Check, "", kAnyKind)                                               \
  X(After, "stablehlo.optimization_barrier", kAnyKind)                 \
  X(Barrier, "stablehlo.optimization_barrier", kAnyKind)               \
  X(Kernel, "stablehlo.custom_call", kAnyKind)

enum class Op : uint8_t {
#define TPU_NAME(name, ...) name,
  TPU_FOR_EACH_ELEMENTWISE_OP(TPU_NAME) TPU_FOR_EACH_OTHER_OP(TPU_NAME)
#undef TPU_NAME
};

struct OpInfo {
  std::string_view name;
  std::string_view mlir_name;  // Empty if the op has no one name in MLIR.
  Kinds accepts;
};

inline constexpr std::array kOps = {
#define TPU_INFO(name, mlir, kinds) OpInfo{#name, mlir, kinds},
    TPU_FOR_EACH_ELEMENTWISE_OP(TPU_INFO) TPU_FOR_EACH_OTHER_OP(TPU_INFO)
#undef TPU_INFO
};

constexpr const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }
constexpr bool is_elementwise(Op op) { return op < Op::Data; }
constexpr bool is_comparison(Op op) { return op >= Op::Equal && op <= Op::LessEqual; }

// Such a node is no value itself, and has the type Bool[]. Only Result nodes use it, each of which
// picks one of its results.
constexpr bool has_several_results(Op op) {
  return op == Op::Sort || op == Op::Attention || op == Op::Loop || op == Op::Branch ||
         op == Op::Call || op == Op::Linalg || op == Op::Tuple;
}
constexpr bool has_regions(Op op) { return op == Op::Loop || op == Op::Branch; }
constexpr bool has_offsets(Op op) { return op == Op::Slice || op == Op::Update; }

}  // namespace tpu::ir
