// The only sparse tensors here are the gradients of embeddings: COO tensors, with the ops that
// autograd and the optimisers apply to them. Their indices and values are ordinary tensors, so most
// of PyTorch's own kernels serve.
#include <ATen/ops/_coalesced_native.h>
#include <ATen/ops/_indices_native.h>
#include <ATen/ops/_nnz_native.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors_native.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_native.h>
#include <ATen/ops/_values_native.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/clone_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/copy_sparse_to_sparse_native.h>
#include <ATen/ops/dense_dim_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/indices_native.h>
#include <ATen/ops/is_coalesced_native.h>
#include <ATen/ops/resize_as_sparse_native.h>
#include <ATen/ops/sparse_dim_native.h>
#include <ATen/ops/sparse_resize_and_clear_native.h>
#include <ATen/ops/sparse_resize_native.h>
#include <ATen/ops/unique_dim.h>
#include <ATen/ops/values_native.h>
#include <ATen/ops/zero_native.h>
#include <torch/library.h>

#include "torch/dispatch/registration.h"

namespace tpu::device {
namespace {

using at::Tensor;
using c10::Scalar;

void refuse(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, c10::toString(op.operator_name()),
      " involves a sparse, quantized or nested tensor, which device \"tpu\" does not support, but "
      "for the sparse gradients of embeddings. Use a dense tensor, or keep this one on the CPU");
}

Tensor sparse_like(const Tensor& model, const Tensor& indices, const Tensor& values,
                   bool coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, model.sizes(),
                                       values.options().layout(c10::kSparse), coalesced);
}

Tensor with_values(const Tensor& self, const Tensor& values) {
  return sparse_like(self, self._indices().clone(), values, self.is_coalesced());
}

c10::List<std::optional<Tensor>> subscript(const Tensor& self) {
  c10::List<std::optional<Tensor>> list;
  for (const Tensor& row : self._indices().unbind(0)) list.push_back(row);
  return list;
}

Tensor coalesce(const Tensor& self) {
  if (self._nnz() == 0) return self.clone()._coalesced_(true);
  const auto [indices, owner, counts] = at::unique_dim(self._indices(), 1, true, true);
  const Tensor values = self._values();
  at::DimVector sizes(values.sizes());
  sizes[0] = indices.size(1);
  return sparse_like(self, indices, values.new_zeros(sizes).index_add_(0, owner, values), true);
}

Tensor add_sparse(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  TORCH_CHECK(other.is_sparse(),
              "add(sparse, dense) is not supported. Use add(dense, sparse) instead.");
  TORCH_CHECK(self.sizes() == other.sizes(),
              "add: expected sizes of 'self' and 'other' to match, but ", self.sizes(),
              " != ", other.sizes());
  if (other._nnz() == 0) return self.clone();
  const Tensor values = other._values().mul(alpha);
  if (!self.is_sparse())
    return self.index_put(subscript(other), values.to(self.scalar_type()), true);
  if (self._nnz() == 0) return with_values(other, values);
  return sparse_like(self, at::cat({self._indices(), other._indices()}, 1),
                     at::cat({self._values(), values}), false);
}

Tensor& add_in_place(Tensor& self, const Tensor& other, const Scalar& alpha) {
  return self.copy_(add_sparse(self, other, alpha));
}

template <Tensor (Tensor::*kOp)(const Tensor&) const>
Tensor scale(const Tensor& self, const Tensor& number) {
  TORCH_CHECK_NOT_IMPLEMENTED(self.is_sparse() && number.dim() == 0,
                              "device \"tpu\" can only scale a sparse tensor by a number");
  return with_values(self, (self._values().*kOp)(number));
}

template <Tensor (Tensor::*kOp)(const Tensor&) const>
Tensor& scale_in_place(Tensor& self, const Tensor& number) {
  return self.copy_(scale<kOp>(self, number));
}

// mul_ by a Python number comes here, with the number first.
Tensor& multiply_into(const Tensor& a, const Tensor& b, Tensor& out) {
  return out.copy_(a.is_sparse() ? scale<&Tensor::mul>(a, b) : scale<&Tensor::mul>(b, a));
}

Tensor negate(const Tensor& self) { return with_values(self, self._values().neg()); }

Tensor mask(const Tensor& self, const Tensor& pattern) {
  return with_values(pattern, self.to_dense().index(subscript(pattern)));
}

Tensor to_dense(const Tensor& self, std::optional<c10::ScalarType> /*type*/,
                std::optional<bool> /*masked_grad*/) {
  return add_sparse(self._values().new_zeros(self.sizes()), self, 1);
}

}  // namespace

void register_refusal(torch::Library& all) {
  all.fallback(torch::CppFunction::makeFromBoxedFunction<refuse>());
}

void refuse_conversions(torch::Library& aten) {
  for (const char* op :
       {"_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csr", "_to_sparse_csc", "_to_sparse_bsr",
        "_to_sparse_bsc", "quantize_per_tensor", "quantize_per_tensor.tensor_qparams",
        "quantize_per_tensor.tensors", "quantize_per_tensor_dynamic", "quantize_per_channel"}) {
    aten.impl(op, torch::CppFunction::makeFromBoxedFunction<refuse>());
  }
}

void register_sparse(torch::Library& aten, torch::Library& all) {
  using namespace at::native;
  register_refusal(all);
  aten.impl("_sparse_coo_tensor_with_dims", new_with_dims_sparse);
  aten.impl("_sparse_coo_tensor_with_dims_and_tensors", new_with_dims_and_tensor_sparse_symint);
  aten.impl("empty.memory_format", empty_sparse_symint);
  aten.impl("empty_like", empty_like_sparse_coo);
  aten.impl("clone", clone_sparse);
  aten.impl("copy_", copy_sparse_wrapper_);
  aten.impl("copy_sparse_to_sparse_", copy_sparse_);
  aten.impl("resize_as_sparse_", resize_as_sparse_);
  aten.impl("sparse_resize_", sparse_resize_);
  aten.impl("sparse_resize_and_clear_", sparse_resize_and_clear_);
  aten.impl("zero_", zero_sparse_);
  aten.impl("sparse_dim", sparse_dim_sparse);
  aten.impl("dense_dim", dense_dim_sparse);
  aten.impl("_nnz", _nnz_sparse);
  aten.impl("is_coalesced", is_coalesced_sparse);
  aten.impl("_coalesced_", _coalesced_sparse_);
  aten.impl("_indices", _indices_sparse);
  aten.impl("_values", _values_sparse);
  aten.impl("indices", indices_sparse);
  aten.impl("values", values_sparse);

  aten.impl("_coalesce", device::coalesce);
  aten.impl("_to_dense", device::to_dense);
  aten.impl("sparse_mask", mask);
  aten.impl("neg", negate);
  aten.impl("add.Tensor", add_sparse);
  aten.impl("add_.Tensor", add_in_place);
  aten.impl("mul.Tensor", scale<&Tensor::mul>);
  aten.impl("mul.out", multiply_into);
  aten.impl("div.Tensor", scale<&Tensor::div>);
  aten.impl("mul_.Tensor", scale_in_place<&Tensor::mul>);
  aten.impl("div_.Tensor", scale_in_place<&Tensor::div>);
}

}  // namespace tpu::device
