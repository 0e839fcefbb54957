#include "torch/device/lapack.h"

#include <ATen/ops/_linalg_eigh.h>
#include <ATen/ops/_linalg_svd.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/geqrf.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_lu_solve.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/ormqr.h>
#include <ATen/record_function.h>

#include <cmath>

#include "torch/tensor/convert.h"

namespace tpu::device {
namespace {

using at::Tensor;
using Form = ir::attr::Linalg;
using Tensors = std::vector<Tensor>;

Tensor cholesky(const Tensor& a) {
  const auto [factor, info] = at::linalg_cholesky_ex(a);
  const Tensor failure = info.unsqueeze(-1);
  factor.diagonal(0, -2, -1).masked_fill_(
      failure.gt(0).logical_and(at::arange(1, a.size(-1) + 1).ge(failure)), NAN);
  return factor;
}

// A program cannot raise, so a matrix that is not finite gives NaN.
Tensors spectrum(const Form& form, const Tensor& given) {
  const Tensor is_bad = given.isfinite().all({-2, -1}, /*keepdim=*/true).logical_not();
  const Tensor a = given.masked_fill(is_bad, 0);
  Tensors results;
  if (form.kind == Form::Kind::Eigh) {
    const auto [values, vectors] = at::_linalg_eigh(a, "L", form.has_vectors);
    results = {values.unsqueeze(-2), vectors};
  } else {
    const auto [left, values, right] = at::_linalg_svd(a, form.is_full, form.has_vectors);
    results = {values.unsqueeze(-2), left, right};
  }
  if (!form.has_vectors) results.resize(1);
  for (Tensor& x : results) x = x.masked_fill(is_bad, NAN);
  return results;
}

Tensors results_of(const Form& form, const Tensors& in) {
  using enum Form::Kind;
  switch (form.kind) {
    case Cholesky:
      return {cholesky(in[0])};
    case Lu: {
      const auto [factors, pivots, info] = at::linalg_lu_factor_ex(in[0]);
      return {factors, pivots.sub(1)};
    }
    case Householder: {
      const auto [packed, scales] = at::geqrf(in[0]);
      return {packed, scales};
    }
    case SolveTriangular:
      return {at::linalg_solve_triangular(in[0], in[1], form.upper, true, form.unit_diagonal)};
    case SolveLu: {
      // The program's own check reports a pivot that is out of range.
      const Tensor pivots = in[2].squeeze(-2).add(1).clamp_(1, in[0].size(-1));
      return {at::linalg_lu_solve(in[0], pivots, in[1], true, form.adjoint)};
    }
    case Reflect:
      return {at::ormqr(in[0].narrow(-1, 0, in[2].size(-1)), in[2].squeeze(-2), in[1], true,
                        form.adjoint)};
    default:
      return spectrum(form, in[0]);
  }
}

}  // namespace

void call_lapack(const Form& form, ir::DType dtype, std::span<const cpu_kernels::Operand> operands,
                 const cpu_kernels::Operand& result) {
  // A short program runs on the user's thread, whose modes and profiler must not see these ops.
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset | c10::python_ks);
  const at::DisableRecordFunctionGuard unrecorded;
  const auto view = [](const cpu_kernels::Operand& x, ir::DType of) {
    return at::from_blob(x.data, to_sizes(x.shape), to_scalar_type(of));
  };
  Tensors in;
  for (const auto& x : operands)
    in.push_back(
        view(x, form.kind == Form::Kind::SolveLu && in.size() == 2 ? ir::DType::S32 : dtype));
  const Tensor all = view(result, dtype);
  try {
    for (int64_t start = 0; const Tensor& x : results_of(form, in)) {
      all.narrow(0, start, x.numel()).view(x.sizes()).copy_(x);
      start += x.numel();
    }
  } catch (const c10::LinAlgError&) {  // An iteration did not converge.
    all.fill_(NAN);
  }
}

}  // namespace tpu::device
