// What the files of lowerings share.
#pragma once

#include "ir/build/checks.h"
#include "ir/build/math.h"
#include "torch/dispatch/lowering.h"

namespace at::meta {}

namespace tpu::ops {

using namespace at::meta;
using namespace device;
using namespace ir;
using at::Tensor;
using c10::IntArrayRef;
using c10::Scalar;
using V = const Value&;
using Dimensions = at::OptionalIntArrayRef;

inline DType dtype_of(const Tensor& tensor) { return to_dtype(tensor.scalar_type()); }
inline Value like(V x, const Scalar& number) { return to_value(number, x.dtype()); }

inline Value floating(V x) {
  require_kind(x.dtype(), kFloat);
  return widen(x);
}
// An optional bound on `x`. An integer that does not fit would wrap, so it is refused.
inline Value bound_like(V x, const std::optional<Scalar>& number) {
  if (!number) return {};
  return is(x.dtype(), kInteger) ? to_checked_value(*number, x.dtype()) : like(x, *number);
}
// `x` with its last `count` axes merged.
Value merge_last(V x, int64_t count);
// `shape` with its last axes replaced by `sizes`.
Dims with_last(const Dims& shape, const Dims& sizes);
// 0, 1, ..., size - 1, as indices.
inline Value positions(int64_t size) { return iota({size}, 0, index_dtype(size)); }
inline Value positions(V x, int64_t axis) {
  return iota(x.shape(), axis, index_dtype(x.size(axis)));
}
// A size, as a run-time scalar of the dtype of `x`.
inline Value size_like(V x, int64_t size) { return integer_scalar(size, x.dtype()); }
// The item for one axis of an argument such as `stride`, which may give one for all.
int64_t nth(IntArrayRef items, int64_t axis);
// The gap between 1 and the next number, and the largest finite number.
double epsilon(DType dtype);
double largest(DType dtype);
Value signbit(V x);

// PyTorch lets an op along a dimension treat a tensor of rank 0 as one of rank 1.
inline Value at_least_1d(V x) { return x.rank() == 0 ? reshape(x, {1}) : x; }
inline int64_t axis_of(V x, int64_t dim) { return c10::maybe_wrap_dim(dim, x.rank()); }
// In ascending order. No dimensions mean all.
Dims axes_of(V x, at::OptionalIntArrayRef dims);
// The shape of a reduction of `x` with keepdim.
Dims kept_shape(V x, const Dims& axes);

// `x` times a factor such as add's alpha, which is nearly always 1.
inline Value scaled(V x, const Scalar& factor) {
  const bool is_one = factor.isBoolean() ? factor.toBool() : factor.equal(1);
  return is_one ? x : x * like(x, factor);
}

// The position of the first greatest or least element along `axis`. NaN beats all.
Value arg_extreme(Op combiner, V x, int64_t axis);

Value vector_norm(V x, double order, const Dims& axes);
// Each half counts from its own end, so that both ends are exact.
Value linspace(V start, V end, int64_t steps);

void require_index_dtype(V index);
// An index that PyTorch's rules accept for an axis of `size`, in the dtype for that size. One out
// of range spoils what is computed from it.
enum class Negative : uint8_t { Invalid, FromEnd };
Value checked_index(V index, int64_t size, Negative negative);
// Widened. One outside [0, 1] spoils what is computed from it.
Value checked_probabilities(V p);
// The coordinates in `x` of each position of `index`, whose value replaces that along `axis`.
Values coordinates_along(V x, int64_t axis, V index);

// The elements of `x` at `index`, which differs from `x` in its size along `axis` alone.
Value take_along(V x, int64_t axis, V index);
// How many of `sorted` come before each of `values`, counting equal ones if `right`. Both run
// along their last axis, and `sorted` has the other axes of `values` or none.
Value search_sorted(V sorted, V values, bool right);

// For an op that writes into parts of its first argument, if it does so in place: none of `inputs`
// may share memory with that, and an expanded one is worth a warning.
void check_overlap(const Call& call, at::TensorList inputs);

// Runs what is pending, and reads a number back.
int64_t read_back(const Call& call, V number);
// For numbers that arrive as a list.
Value upload(const Call& call, IntArrayRef numbers);

// Meta functions for the pointwise ops that PyTorch does not give one.
struct SameDtype : at::TensorIteratorBase {
  void meta(const Tensor& self) { build_borrowing_unary_op(maybe_get_output(), self); }
};
struct ToFloat : at::TensorIteratorBase {
  void meta(const Tensor& self) { build_borrowing_unary_float_op(maybe_get_output(), self); }
};
struct Promoted : at::TensorIteratorBase {
  void meta(const Tensor& a, const Tensor& b) {
    build_borrowing_binary_op(maybe_get_output(), a, b);
  }
};
struct Predicate : at::TensorIteratorBase {
  void meta(const Tensor& self) {
    build_borrowing_unary_force_boolean_op(maybe_get_output(), self);
  }
};
struct Comparison : at::TensorIteratorBase {
  void meta(const Tensor& a, const Tensor& b) {
    build_borrowing_comparison_op(maybe_get_output(), a, b);
  }
};

}  // namespace tpu::ops
