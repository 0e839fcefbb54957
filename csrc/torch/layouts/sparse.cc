// Conversions, sums, elementwise products and masks of sparse tensors.
#include <ATen/ExpandUtils.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/ops/_convert_indices_from_csr_to_coo.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/_validate_compressed_sparse_indices.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/searchsorted.h>

#include "torch/dispatch/registration.h"
#include "torch/layouts/entries.h"
#include "torch/layouts/kernels.h"

// PyTorch's portable kernels call this hook, which it exports but has no header for.
namespace at::native {
DECLARE_DISPATCH(Tensor (*)(const Tensor&, IntArrayRef), flatten_indices_stub)
}  // namespace at::native

namespace tpu::device::layouts {
namespace {

using at::Tensor;
using c10::Scalar;
using Subscript = c10::List<std::optional<Tensor>>;

Tensor coo(c10::IntArrayRef sizes, const Tensor& indices, const Tensor& values, bool coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes,
                                       values.options().layout(c10::kSparse), coalesced);
}

Tensor as_coo(const Tensor& x) { return x.is_sparse() ? x : x.to_sparse(); }

// The row-major place of each entry.
Tensor places(const Tensor& indices, c10::IntArrayRef sizes) {
  Tensor place = indices.new_zeros({indices.size(1)});
  for (int64_t axis = 0; axis < indices.size(0); ++axis)
    place = indices[axis].add(place, sizes[axis]);
  return place;
}

// A first axis is added, so that there is one to index even without sparse dimensions.
Subscript subscript(const Tensor& indices) {
  Subscript list{indices.new_zeros({indices.size(1)})};
  for (const Tensor& row : indices.unbind(0)) list.push_back(row);
  return list;
}

Tensor add_into(const Tensor& dense, const Tensor& indices, const Tensor& values) {
  if (indices.size(0) == 0) return dense.add(values.sum(0, false, dense.scalar_type()));
  Subscript list = subscript(indices);
  list.erase(list.begin());
  return dense.index_put(list, values.to(dense.scalar_type()), /*accumulate=*/true);
}

Tensor to_dense(const Tensor& self, std::optional<c10::ScalarType> type,
                std::optional<bool> /*masked_grad*/) {
  TORCH_CHECK(!type, "dtype argument is not supported by sparse_to_dense");
  const Entries x(self);
  return add_into(x.values.new_zeros(self.sizes()), x.indices, x.values);
}

Tensor coalesce(const Tensor& self) {
  if (self._nnz() < 2) return self.clone()._coalesced_(true);
  const Entries x(self);
  const auto [distinct, owner] = at::_unique(places(x.indices, self.sizes()), true, true);
  at::DimVector sizes(x.values.sizes());
  sizes[0] = distinct.numel();
  return coo(self.sizes(),
             x.indices.new_zeros({x.indices.size(0), sizes[0]}).index_copy_(1, owner, x.indices),
             x.values.new_zeros(sizes).index_add_(0, owner, x.values), true);
}

// The values of a sparse tensor at `indices`, which are zero where it has no entry.
struct Lookup {
  Tensor values, is_found;

  Lookup(const Tensor& sparse, const Tensor& indices) {
    const Entries x(as_coo(sparse).coalesce());
    TORCH_CHECK(x.indices.size(0) == indices.size(0),
                "expected tensors of one number of sparse "
                "dimensions, but got ",
                x.indices.size(0), " and ", indices.size(0));
    at::DimVector one(x.values.sizes());
    one[0] = 1;
    // An entry that nothing matches comes last.
    const Tensor sorted = places(x.indices, sparse.sizes()),
                 wanted = places(indices, sparse.sizes());
    const Tensor at = at::searchsorted(sorted, wanted);
    is_found = at::cat({sorted, sorted.new_full({1}, -1)}).index_select(0, at).eq(wanted);
    values = at::cat({x.values, x.values.new_zeros(one)})
                 .index_select(0, at.masked_fill(is_found.logical_not(), sorted.numel()));
  }
};

Tensor values_at(const Tensor& x, const Tensor& indices) {
  return is_dense(x) ? x.unsqueeze(0).index(subscript(indices)) : Lookup(x, indices).values;
}

void require_same_sizes(const char* op, const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.sizes() == b.sizes(), op, ": expected sizes of 'self' and 'other' to match, but ",
              a.sizes(), " != ", b.sizes());
}

Tensor add(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  TORCH_CHECK(!is_dense(other),
              "add(sparse, dense) is not supported. Use add(dense, sparse) instead.");
  require_same_sizes("add", self, other);
  const c10::ScalarType type = at::result_type(self, other);
  const Entries y(other);
  // This checks and converts `alpha` as a dense sum does.
  const Tensor values = y.values.new_zeros(y.values.sizes(), type).add(y.values, alpha);
  if (is_dense(self)) return add_into(self.to(type), y.indices, values);
  if (has_blocks(self)) return on_host("aten::add", "Tensor", {self, other, alpha});
  const Entries x(self);
  const bool is_copy = self._nnz() == 0 && other.is_sparse();
  const Tensor sum = is_copy ? coo(self.sizes(), y.indices.clone(), values, other.is_coalesced())
                             : coo(self.sizes(), at::cat({x.indices, y.indices}, 1),
                                   at::cat({x.values, values}), false);
  return self.is_sparse() ? sum : sum.to_sparse(self.layout());
}

Tensor multiply(const Tensor& a, const Tensor& b) {
  if (!a.is_sparse()) return layouts::multiply(b, a);
  if (is_dense(b) && b.dim() == 0) return with_values(a, a._values().mul(b));
  if (is_dense(b) && at::is_expandable_to(b.sizes(), a.sizes()))
    return with_values(a, a._values().mul(values_at(b.expand(a.sizes()), a._indices())));
  if (a.sizes() != b.sizes() || a.sparse_dim() != b.sparse_dim())
    return on_host("aten::mul", "Tensor", {a, b});
  const Entries x(a.coalesce());
  const Lookup y(b, x.indices);
  const Tensor both = y.is_found.nonzero().squeeze(1);
  return coo(a.sizes(), x.indices.index_select(1, both),
             x.values.mul(y.values).index_select(0, both), true);
}

Tensor mask(const Tensor& self, const Tensor& pattern) {
  require_same_sizes("sparse_mask", self, pattern);
  if (has_blocks(pattern)) return on_host("aten::sparse_mask", "", {self, pattern});
  return with_values(pattern, values_at(self, Entries(pattern).indices));
}

// The entries of `self`, each times the number of those of `pattern` in its place, or at most once.
Tensor project(const Tensor& self, const Tensor& pattern, bool accumulate) {
  const Tensor ones =
      with_values(pattern, pattern._values().new_ones(pattern._values().sizes(), c10::kInt));
  const Tensor matches = Lookup(ones, self._indices()).values;
  return with_values(
      self, self._values().mul(accumulate ? matches : matches.gt(0)).to(self.scalar_type()));
}

// The check raises at once, so it reads the indices.
void validate(bool by_rows, const Tensor& starts, const Tensor& plain, int64_t count, int64_t size,
              int64_t entries) {
  at::_validate_compressed_sparse_indices(by_rows, starts.cpu(), plain.cpu(), count, size, entries);
}

}  // namespace

Entries::Entries(const Tensor& sparse) {
  if (sparse.is_sparse() || has_blocks(sparse)) {
    const Tensor x = as_coo(sparse);
    indices = x._indices();
    values = x._values();
    return;
  }
  const auto [starts, plain] = at::sparse_csr::getCompressedPlainIndices(sparse);
  indices = at::_convert_indices_from_csr_to_coo(starts, plain, false,
                                                 sparse.layout() == c10::kSparseCsc);
  values = sparse.values().flatten(0, plain.dim() - 1);
}

Tensor with_values(const Tensor& model, const Tensor& values) {
  if (model.is_sparse())
    return coo(model.sizes(), model._indices().clone(), values, model.is_coalesced());
  const auto [starts, plain] = at::sparse_csr::getCompressedPlainIndices(model);
  return at::_sparse_compressed_tensor_unsafe(starts.clone(), plain.clone(),
                                              values.reshape(model.values().sizes()), model.sizes(),
                                              values.options().layout(model.layout()));
}

}  // namespace tpu::device::layouts

namespace tpu::device {

void register_conversions(torch::Library& aten) {
  for (const char* op : {"_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csr", "_to_sparse_csc",
                         "_to_sparse_bsr", "_to_sparse_bsc"}) {
    layouts::borrow(aten, op, c10::DispatchKey::CPU);
  }
  aten.impl("_validate_compressed_sparse_indices", layouts::validate);
}

void register_sparse(torch::Library& coo, torch::Library& compressed) {
  using namespace layouts;
  at::native::flatten_indices_stub.set_privateuse1_dispatch_ptr(places);
  for (torch::Library* aten : {&coo, &compressed}) {
    aten->impl("_to_dense", layouts::to_dense);
    aten->impl("sparse_mask", mask);
    aten->impl("add.Tensor", layouts::add);
    aten->impl("add_.Tensor", [](Tensor& a, const Tensor& b, const Scalar& alpha) -> Tensor& {
      return assign(a, layouts::add(a, b, alpha));
    });
    aten->impl("add.out",
               [](const Tensor& a, const Tensor& b, const Scalar& alpha, Tensor& out) -> Tensor& {
                 return assign(out, layouts::add(a, b, alpha));
               });
  }
  coo.impl("_coalesce", layouts::coalesce);
  coo.impl("_sparse_mask_projection", project);
  coo.impl("mul.Tensor", layouts::multiply);
  coo.impl("mul_.Tensor", [](Tensor& a, const Tensor& b) -> Tensor& {
    const Tensor product = layouts::multiply(a, b);
    return assign(a, is_dense(a) ? product.to_dense() : product);
  });
  coo.impl("mul.out", [](const Tensor& a, const Tensor& b, Tensor& out) -> Tensor& {
    return assign(out, layouts::multiply(a, b));
  });
}

}  // namespace tpu::device
