// Products of 8-bit matrices.
#include "ir/build/packed_matmul.h"
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

void require_matrix(V x, bool right_dtype, const char* expected) {
  TORCH_CHECK(x.rank() == 2 && right_dtype, current_origin(), " expected a matrix of ", expected,
              ", but got ", info(x.dtype()).name, to_sizes(x.shape()));
}

Value integer_product(V a, V b) {
  require_matrix(a, width(a.dtype()) == 1 && is(a.dtype(), kInteger), "int8 or uint8");
  require_matrix(b, b.dtype() == DType::S8, "int8");
  return matmul(convert(a, DType::S32), convert(b, DType::S32), Precision::Default);
}

Value weight_only_product(V x, V weight, V scales) {
  require_matrix(x, is(x.dtype(), kFloat), "floats");
  require_matrix(weight, weight.dtype() == DType::S8, "int8");
  TORCH_CHECK(scales.shape() == Dims{weight.size(0)},
              "_weight_int8pack_mm: expect scales to be 1d tensor with size ", weight.size(0));
  const PackedWeights packed{
      .codes = weight, .scales = unsqueeze(scales, 1), .group = weight.size(1)};
  return convert(PackedMatmul{.x = x, .weights = packed, .precision = matmul_precision()}.build(),
                 x.dtype());
}

// A scale is one number, or one for each row of `a` or column of `b`.
Value scaled_product(V a, V b, V a_scale, V b_scale, V bias, V result_scale,
                     std::optional<c10::ScalarType> type) {
  for (V x : {a, b}) require_matrix(x, is(x.dtype(), kFloat) && width(x.dtype()) == 1, "float8");
  const auto factor = [](V scale, const Dims& shape) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        scale.dtype() == DType::F32 && (scale.numel() == 1 || scale.numel() == product(shape)),
        current_origin(),
        " on device \"tpu\" takes float32 scales for a whole tensor, or for its rows or columns, "
        "but got ",
        info(scale.dtype()).name, to_sizes(scale.shape()));
    return reshape(scale, scale.numel() == 1 ? Dims() : shape);
  };
  // bfloat16 holds every float8 exactly.
  Value y = matmul(convert(a, DType::BF16), convert(b, DType::BF16), Precision::Default) *
            factor(a_scale, {a.size(0), 1}) * factor(b_scale, {1, b.size(1)});
  if (bias) y = y + convert(flatten(bias), DType::F32);
  const DType dtype = type ? to_dtype(*type) : a.dtype();
  if (result_scale && width(dtype) == 1) y = y / factor(result_scale, {});
  return convert(y, dtype);
}

const OpFamily kQuantized([] {
  lower("_int_mm", integer_product);
  lower("_weight_int8pack_mm", weight_only_product);
  lower("_scaled_mm", scaled_product);
  lower("_scaled_mm_v2", [](Call& call, V a, V b, at::TensorList a_scales, IntArrayRef /*recipe*/,
                            IntArrayRef /*swizzle*/, at::TensorList b_scales) {
    constexpr size_t kBias = 8, kType = 9;
    TORCH_CHECK_NOT_IMPLEMENTED(a_scales.size() == 1 && b_scales.size() == 1,
                                "scaled_mm on device \"tpu\" takes one scale for each matrix");
    return scaled_product(a, b, read(a_scales[0]), read(b_scales[0]), call.value(kBias), {},
                          call.argument(kType).toOptional<c10::ScalarType>());
  });
});

}  // namespace
}  // namespace tpu::ops
