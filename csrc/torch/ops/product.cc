// Products of matrices and vectors.
#include <ATen/ops/_addmm_activation_meta.h>
#include <ATen/ops/addmm_meta.h>
#include <ATen/ops/addmv_meta.h>
#include <ATen/ops/baddbmm_meta.h>
#include <ATen/ops/bmm_meta.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm_meta.h>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

Value times(V a, V b) { return matmul(a, b, matmul_precision()); }

// With a beta of zero, NaN in `addend` is ignored.
Value add_product(V addend, V product, const Scalar& beta, const Scalar& alpha) {
  if (beta.isBoolean() ? !beta.toBool() : beta.equal(0)) return scaled(product, alpha);
  return scaled(product, alpha) + scaled(convert(addend, product.dtype()), beta);
}

Value multiply_add(V addend, V a, V b, const Scalar& beta, const Scalar& alpha) {
  return add_product(addend, times(a, b), beta, alpha);
}

// The forms with `out_dtype` can keep the float32 sums of narrow floats.
template <int64_t kRank>
Value product_as(V a, V b, c10::ScalarType type) {
  TORCH_CHECK(a.rank() == kRank && b.rank() == kRank, current_origin(), " expected two ", kRank,
              "D tensors, but got sizes ", to_sizes(a.shape()), " and ", to_sizes(b.shape()));
  TORCH_CHECK(to_dtype(type) == a.dtype() || to_dtype(type) == wide(a.dtype()), current_origin(),
              ": out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs, but got ",
              type);
  return convert(times(a, b), to_dtype(type));
}

template <int64_t kRank>
Value multiply_add_as(V addend, V a, V b, c10::ScalarType type, const Scalar& beta,
                      const Scalar& alpha) {
  const Value checked = product_as<kRank>(a, b, type);
  return convert(multiply_add(broadcast_to(addend, checked.shape()), a, b, beta, alpha),
                 to_dtype(type));
}

Value dot(V a, V b) {
  TORCH_CHECK(a.rank() == 1 && b.rank() == 1, "1D tensors expected, but got ", a.rank(), "D and ",
              b.rank(), "D tensors");
  TORCH_CHECK(a.dtype() == b.dtype(), "dot : expected both vectors to have same dtype, but found ",
              info(a.dtype()).name, " and ", info(b.dtype()).name);
  TORCH_CHECK(a.numel() == b.numel(), "inconsistent tensor size, expected two vectors of one ",
              "length, but got ", a.numel(), " and ", b.numel(), " elements");
  return convert(reshape(times(unsqueeze(a, 0), unsqueeze(b, 1)), {}), a.dtype());
}

// A matrix is cut into groups at `ends`: the first along its rows, the second along its columns,
// or both along the axis that they share.
Value grouped_product(V a, V b, V ends, V bias, std::optional<c10::ScalarType> type) {
  TORCH_CHECK(a.rank() == 2 || a.rank() == 3, "mat_a has to be 2 or 3d");
  TORCH_CHECK(b.rank() == 2 || b.rank() == 3, "mat_b has to be 2 or 3d");
  TORCH_CHECK(a.size(-1) == b.size(-2), "contraction dimension of mat_a and mat_b must match");
  TORCH_CHECK(
      static_cast<bool>(ends) == (a.rank() == 2 || b.rank() == 2),
      "Have to provide offsets if there is a 2d matrix, or no offset if both matrices are 3d");
  TORCH_CHECK(!bias, "Bias not supported yet");
  TORCH_CHECK(!type || to_dtype(*type) == a.dtype(),
              "Grouped gemm output dtype must match `mat_a` dtype");
  if (!ends) return convert(times(a, b), a.dtype());
  TORCH_CHECK(ends.rank() == 1, "offs has to be 1D");
  TORCH_CHECK(ends.dtype() == DType::S32, "Offsets have to be int32");

  const bool by_columns = a.rank() == 3;
  const int64_t length = by_columns ? b.size(1) : b.rank() == 3 ? a.size(0) : b.size(0);
  const Value sizes = ends - extend(ends, 0, 1, -1, constant(0, DType::S32));
  const Value invalid = (sizes < 0) | (ends > size_like(ends, length));
  check(invalid, {Violation::IndexOutOfRange});
  // The check is not reported until a read, so meanwhile the kernels get something harmless.
  const Value checked = where(amax(invalid), 0, sizes);
  const auto product = [&](V x, V y) { return ragged_matmul(x, y, checked, matmul_precision()); };
  if (by_columns) return swap_last_axes(product(swap_last_axes(b), swap_last_axes(a)));
  return product(b.rank() == 3 ? a : swap_last_axes(a), b);
}

const OpFamily kProduct([] {
  structured<structured_mm>("mm", times);
  structured<structured_bmm>("bmm", times);
  structured<structured_addmm>("addmm", multiply_add);
  structured<structured_baddbmm>("baddbmm", multiply_add);
  structured<structured_addmv>(
      "addmv", [](V addend, V matrix, V vector, const Scalar& beta, const Scalar& alpha) {
        return add_product(addend, flatten(times(matrix, unsqueeze(vector, 1))), beta, alpha);
      });
  structured<structured__addmm_activation>(
      "_addmm_activation", [](const Tensor& addend, const Tensor& a, const Tensor& b,
                              const Scalar& beta, const Scalar& alpha, bool gelu) {
        const Tensor y = addend.addmm(a, b, beta, alpha);
        return gelu ? at::gelu(y) : y.relu();
      });
  lower("addbmm", [](V addend, V a, V b, const Scalar& beta, const Scalar& alpha) {
    TORCH_CHECK(a.rank() == 3 && b.rank() == 3, "batch1 and batch2 must be 3D tensors");
    const Value total = sum(times(a, b), {0});
    return convert(add_product(broadcast_to(addend, total.shape()), total, beta, alpha), a.dtype());
  });
  lower("mm.dtype", product_as<2>);
  lower("bmm.dtype", product_as<3>);
  lower("addmm.dtype", multiply_add_as<2>);
  lower("baddbmm.dtype", multiply_add_as<3>);
  lower("_grouped_mm", grouped_product);
  lower("dot", dot);
  lower("vdot", [](V a, V b) { return dot(conj(a), b); });
});

}  // namespace
}  // namespace tpu::ops
