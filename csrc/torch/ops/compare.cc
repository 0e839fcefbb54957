// Ops that compare elements, or choose between them.

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/clamp_max_meta.h>
#include <ATen/ops/clamp_meta.h>
#include <ATen/ops/clamp_min_meta.h>
#include <ATen/ops/eq_meta.h>
#include <ATen/ops/fmax_meta.h>
#include <ATen/ops/fmin_meta.h>
#include <ATen/ops/ge_meta.h>
#include <ATen/ops/gt_meta.h>
#include <ATen/ops/heaviside_meta.h>
#include <ATen/ops/le_meta.h>
#include <ATen/ops/lt_meta.h>
#include <ATen/ops/maximum_meta.h>
#include <ATen/ops/minimum_meta.h>
#include <ATen/ops/ne_meta.h>
#include <ATen/ops/result_type.h>
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

Value equal(V a, V b) { return a == b; }
Value not_equal(V a, V b) { return a != b; }
Value less(V a, V b) { return a < b; }
Value less_equal(V a, V b) { return a <= b; }
Value greater(V a, V b) { return a > b; }
Value greater_equal(V a, V b) { return a >= b; }
Value larger(V a, V b) { return maximum(a, b); }
Value smaller(V a, V b) { return minimum(a, b); }

Value bound(V x, V low, V high) {
  const Value raised = low ? maximum(x, low) : x;
  return high ? minimum(raised, high) : raised;
}

struct Selection : at::TensorIteratorBase {
  void meta(const Tensor& condition, const Tensor& a, const Tensor& b) {
    TORCH_CHECK(condition.scalar_type() == c10::kBool || condition.scalar_type() == c10::kByte,
                "where expected condition to be a boolean tensor, but got a tensor with dtype ",
                condition.scalar_type());
    const c10::ScalarType type = at::result_type(a, b);
    const Tensor& out = maybe_get_output();
    TORCH_CHECK(!out.defined() || out.scalar_type() == type, "Expected out type to be ", type,
                " but got ", out.scalar_type());
    // The adapter has checked the devices, and allocates on the right one.
    build(at::TensorIteratorConfig()
              .check_all_same_dtype(false)
              .check_all_same_device(false)
              .declare_static_dtype_and_device(type, c10::kPrivateUse1)
              .add_output(out)
              .add_const_input(condition)
              .add_const_input(a)
              .add_const_input(b));
  }
};

Value masked_fill(Call& call, V x, V mask, V fill) {
  check_overlap(call, {});
  if (call.form() == Call::Form::InPlace)
    at::assert_no_partial_overlap(call.output(), call.argument(1).toTensor());
  TORCH_CHECK(mask.dtype() == DType::Bool,
              "masked_fill_ only supports boolean masks, but got mask with dtype ",
              info(mask.dtype()).name);
  TORCH_CHECK(fill.rank() == 0,
              "masked_fill_ only supports a 0-dimensional value tensor, but got tensor with ",
              fill.rank(), " dimension(s).");
  if (is(fill.dtype(), kComplex) && !is(x.dtype(), kComplex | kBoolean))
    check(imag(fill) != 0, {Violation::BadValue});
  return where(mask, convert(fill, x.dtype()), x);
}

void assert_true(V condition, std::shared_ptr<const std::string> message) {
  TORCH_CHECK(condition.numel() == 1, "Boolean value of Tensor with ", condition.numel(),
              " values is ambiguous");
  check(condition == 0, {Violation::FailedAssertion, std::move(message)});
}

const OpFamily kCompare([] {
  pointwise<structured_eq_Tensor>("eq.Tensor", equal);
  pointwise<structured_eq_Scalar>("eq.Scalar", equal);
  pointwise<structured_ne_Tensor>("ne.Tensor", not_equal);
  pointwise<structured_ne_Scalar>("ne.Scalar", not_equal);
  pointwise<structured_lt_Tensor>("lt.Tensor", less);
  pointwise<structured_lt_Scalar>("lt.Scalar", less);
  pointwise<structured_le_Tensor>("le.Tensor", less_equal);
  pointwise<structured_le_Scalar>("le.Scalar", less_equal);
  pointwise<structured_gt_Tensor>("gt.Tensor", greater);
  pointwise<structured_gt_Scalar>("gt.Scalar", greater);
  pointwise<structured_ge_Tensor>("ge.Tensor", greater_equal);
  pointwise<structured_ge_Scalar>("ge.Scalar", greater_equal);
  lower("equal", [](const Tensor& a, const Tensor& b) {
    return Call::Returns{a.sizes() == b.sizes() && a.eq(b).all().item<bool>()};
  });
  lower("_assert_async", [](V condition) { assert_true(condition, nullptr); });
  lower("_assert_async.msg", [](V condition, std::string_view message) {
    assert_true(condition, std::make_shared<std::string>(message));
  });

  pointwise<Comparison>("logical_and", [](V a, V b) { return (a != 0) & (b != 0); });
  pointwise<Comparison>("logical_or", [](V a, V b) { return (a != 0) | (b != 0); });
  pointwise<Comparison>("logical_xor", [](V a, V b) { return (a != 0) ^ (b != 0); });

  pointwise<structured_maximum>("maximum", larger);
  pointwise<structured_minimum>("minimum", smaller);
  pointwise<structured_fmax>("fmax", [](V a, V b) { return where((a > b) | isnan(b), a, b); });
  pointwise<structured_fmin>("fmin", [](V a, V b) { return where((a < b) | isnan(b), a, b); });
  pointwise<structured_heaviside>("heaviside", [](V x, V at_zero) {
    return where(x == 0, at_zero, convert(x > 0, x.dtype()));
  });
  pointwise<structured_clamp>(
      "clamp", [](V x, const std::optional<Scalar>& low, const std::optional<Scalar>& high) {
        return bound(x, bound_like(x, low), bound_like(x, high));
      });
  pointwise<structured_clamp_Tensor>("clamp.Tensor", bound);
  pointwise<structured_clamp_min>(
      "clamp_min", [](V x, const Scalar& low) { return maximum(x, bound_like(x, low)); });
  pointwise<structured_clamp_min_Tensor>("clamp_min.Tensor", larger);
  pointwise<structured_clamp_max>(
      "clamp_max", [](V x, const Scalar& high) { return minimum(x, bound_like(x, high)); });
  pointwise<structured_clamp_max_Tensor>("clamp_max.Tensor", smaller);

  structured<Selection>(
      "where.self", [](Call& call, V condition, const Tensor& a, const Tensor& b) {
        return where(convert(condition, DType::Bool), read(a, call.dtype()), read(b, call.dtype()));
      });
  lower("masked_fill.Tensor", masked_fill);
  lower("masked_fill.Scalar", [](Call& call, V x, V mask, const Scalar& fill) {
    return masked_fill(call, x, mask, to_checked_value(fill, x.dtype()));
  });
});

}  // namespace
}  // namespace tpu::ops
