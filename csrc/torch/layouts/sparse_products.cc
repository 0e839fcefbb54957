// Products of sparse and dense matrices. Each entry sends a row of the dense one to its own row.
#include <ATen/ops/arange.h>

#include "torch/dispatch/registration.h"
#include "torch/layouts/entries.h"
#include "torch/layouts/kernels.h"

namespace tpu::device {
namespace {

using namespace layouts;
using at::Tensor;
using c10::Scalar;

// In a narrow dtype, a long row would lose its late terms.
Tensor widened(const Tensor& x) {
  return x.is_floating_point() && x.element_size() < 4 ? x.to(c10::kFloat) : x;
}

void require_factors(const char* op, const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0) &&
                  (is_dense(a) || a.dense_dim() == 0) && (is_dense(b) || b.dense_dim() == 0),
              op, ": mat1 and mat2 shapes cannot be multiplied (", a.sizes(), " and ", b.sizes(),
              ")");
  TORCH_CHECK(a.scalar_type() == b.scalar_type(), op,
              ": expected mat1 and mat2 to have the same dtype, but got ", a.scalar_type(), " and ",
              b.scalar_type());
}

struct Messages {
  Tensor from, to, weights;

  Messages(const Tensor& sparse, bool transposed) {
    const Entries x(sparse);
    from = x.indices[transposed ? 0 : 1];
    to = x.indices[transposed ? 1 : 0];
    weights = widened(x.values).unsqueeze(1);
  }
  Tensor of(const Tensor& dense) const { return dense.index_select(0, from).mul(weights); }
  Tensor total(const Tensor& dense, int64_t rows) const {
    return weights.new_zeros({rows, dense.size(1)}).index_add_(0, to, of(dense));
  }
};

Tensor wide_product(const char* op, const Tensor& a, const Tensor& b) {
  require_factors(op, a, b);
  return is_dense(b) ? Messages(a, false).total(b, a.size(0))
                     : Messages(b, true).total(a.t(), b.size(1)).t().contiguous();
}

// With a beta of zero, NaN in `base` is ignored.
Tensor blend(const Tensor& base, const Tensor& product, const Scalar& beta, const Scalar& alpha) {
  const Tensor scaled = product.mul(alpha);
  return beta.toComplexDouble() == 0.0 ? scaled : scaled.add(base.expand(product.sizes()), beta);
}

Tensor mm(const Tensor& a, const Tensor& b) {
  if (is_dense(a) == is_dense(b)) return on_host("aten::mm", "", {a, b});
  return wide_product("mm", a, b).to(a.scalar_type());
}

Tensor addmm(const Tensor& base, const Tensor& a, const Tensor& b, const Scalar& beta,
             const Scalar& alpha) {
  if (!is_dense(base) || is_dense(a) == is_dense(b))
    return on_host("aten::addmm", "", {base, a, b, beta, alpha});
  return blend(base, wide_product("addmm", a, b), beta, alpha).to(a.scalar_type());
}

Tensor mv(const Tensor& a, const Tensor& x) { return device::mm(a, x.unsqueeze(1)).squeeze(1); }

Tensor sampled_addmm(const Tensor& pattern, const Tensor& a, const Tensor& b, const Scalar& beta,
                     const Scalar& alpha) {
  if (pattern.layout() != c10::kSparseCsr || !is_dense(a) || !is_dense(b) || a.dim() != 2 ||
      pattern.sizes() != c10::IntArrayRef{a.size(0), b.size(-1)}) {
    return on_host("aten::sparse_sampled_addmm", "", {pattern, a, b, beta, alpha});
  }
  require_factors("sampled_addmm", a, b);
  const Entries x(pattern);
  const Tensor dots =
      widened(a.index_select(0, x.indices[0])).mul(b.t().index_select(0, x.indices[1])).sum(1);
  return with_values(pattern, blend(x.values, dots, beta, alpha).to(a.scalar_type()));
}

bool picks_one(std::string_view reduction) { return reduction != "sum" && reduction != "mean"; }

// The second result has the entry that gave each greatest or least element.
std::tuple<Tensor, Tensor> reduce_messages(const Tensor& a, const Tensor& b,
                                           std::string_view name) {
  require_factors("sparse.mm", a, b);
  const Messages messages(a, false);
  const Tensor all = messages.of(b), to = messages.to.unsqueeze(1).expand(all.sizes());
  const Tensor result =
      all.new_zeros({a.size(0), b.size(1)}).scatter_reduce_(0, to, all, name, false);
  if (!picks_one(name)) return {result.to(b.scalar_type()), to.new_empty({0})};
  const Tensor entry = at::arange(a._nnz(), to.options()).unsqueeze(1).expand(all.sizes());
  const Tensor lost = all.ne(result.index_select(0, messages.to)).logical_and(all.eq(all));
  return {result.to(b.scalar_type()),
          to.new_full(result.sizes(), a._nnz())
              .scatter_reduce_(0, to, entry.masked_fill(lost, a._nnz()), "amin")};
}

std::tuple<Tensor, Tensor> reduce_messages_backward(const Tensor& a, const Tensor& grad,
                                                    const Tensor& b, std::string_view name,
                                                    const Tensor& winners,
                                                    std::array<bool, 2> wanted) {
  const auto [from, to, weights] = Messages(a, false);
  Tensor share = widened(grad).index_select(0, to);
  if (name == "mean") share = share.div(a.crow_indices().diff().index_select(0, to).unsqueeze(1));
  if (picks_one(name)) {
    share = share.masked_fill(
        winners.index_select(0, to).ne(at::arange(a._nnz(), to.options()).unsqueeze(1)), 0);
  }
  return {
      wanted[0] ? with_values(a, share.mul(b.index_select(0, from)).sum(1).to(a.scalar_type()))
                : Tensor(),
      wanted[1]
          ? share.new_zeros(b.sizes()).index_add_(0, from, share.mul(weights)).to(b.scalar_type())
          : Tensor()};
}

}  // namespace

void register_sparse_products(torch::Library& coo, torch::Library& compressed) {
  using T = const Tensor&;
  using S = const Scalar&;
  for (torch::Library* aten : {&coo, &compressed}) {
    aten->impl("mm", device::mm);
    aten->impl("mm.out",
               [](T a, T b, Tensor& out) -> Tensor& { return assign(out, device::mm(a, b)); });
    aten->impl("mv", device::mv);
    aten->impl("addmm", device::addmm);
    aten->impl("addmm_", [](Tensor& base, T a, T b, S beta, S alpha) -> Tensor& {
      return assign(base, device::addmm(base, a, b, beta, alpha));
    });
    aten->impl("addmm.out", [](T base, T a, T b, S beta, S alpha, Tensor& out) -> Tensor& {
      return assign(out, device::addmm(base, a, b, beta, alpha));
    });
    aten->impl("addmv.out", [](T base, T a, T x, S beta, S alpha, Tensor& out) -> Tensor& {
      return assign(out, blend(base, device::mv(a, x), beta, alpha));
    });
  }
  compressed.impl("sparse_sampled_addmm", sampled_addmm);
  compressed.impl("_sparse_mm_reduce_impl", reduce_messages);
  compressed.impl("_sparse_mm_reduce_impl_backward", reduce_messages_backward);
}

}  // namespace tpu::device
