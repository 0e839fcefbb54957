// Factorisations and solvers. Their matrices are column-major, as PyTorch's are.
#include <ATen/native/LinearAlgebraUtils.h>
#include <ATen/ops/_linalg_check_errors.h>
#include <ATen/ops/_linalg_det_meta.h>
#include <ATen/ops/_linalg_eigh_meta.h>
#include <ATen/ops/_linalg_slogdet_meta.h>
#include <ATen/ops/_linalg_solve_ex_meta.h>
#include <ATen/ops/_linalg_svd_meta.h>
#include <ATen/ops/linalg_cholesky.h>
#include <ATen/ops/linalg_cholesky_ex_meta.h>
#include <ATen/ops/linalg_cross_meta.h>
#include <ATen/ops/linalg_inv_ex_meta.h>
#include <ATen/ops/linalg_lu_factor_ex_meta.h>
#include <ATen/ops/linalg_lu_meta.h>
#include <ATen/ops/linalg_lu_solve_meta.h>
#include <ATen/ops/linalg_qr_meta.h>
#include <ATen/ops/lu_unpack_meta.h>
#include <ATen/ops/triangular_solve_meta.h>

#include <cmath>

#include "ir/build/matrix.h"
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

using namespace matrix;

Value checked_matrix(V a) {
  TORCH_CHECK(a.rank() >= 2, current_origin(),
              ": The input tensor must have at least 2 dimensions.");
  TORCH_CHECK(is(a.dtype(), kInexact), current_origin(),
              ": Expected a floating point or complex tensor as input. Got ", info(a.dtype()).name);
  return widen(a);
}

Value square_matrix(V a) {
  TORCH_CHECK(checked_matrix(a).size(-1) == a.size(-2), current_origin(),
              ": A must be batches of square matrices, but they are ", a.size(-2), " by ",
              a.size(-1), " matrices");
  return widen(a);
}

Value right_hand_side(V a, V b, bool left = true) {
  TORCH_CHECK(checked_matrix(b).size(left ? -2 : -1) == a.size(-2) && a.dtype() == b.dtype(),
              current_origin(), ": Incompatible shapes or dtypes of A and B, ",
              info(a.dtype()).name, to_sizes(a.shape()), " and ", info(b.dtype()).name,
              to_sizes(b.shape()));
  return widen(b);
}

Value column_major(Call& call, V result, DType dtype, size_t index = 0) {
  const IntArrayRef sizes = to_sizes(result.shape());
  call.define_output(index, sizes, at::native::batched_matrix_contiguous_strides(sizes, true),
                     to_scalar_type(dtype));
  return result;
}

// `info` is the last of the results.
void finish_checked(Call& call, const Values& results, bool check_errors, const char* name) {
  call.finish(results);
  const Tensor& info = call.output(results.size() - 1);
  if (check_errors) at::_linalg_check_errors(info, name, info.dim() == 0);
}

Value singular_pivot(const Lu& lu) { return first_failure(diagonal(lu.factors) == 0); }

Lu given_lu(V factors, V pivots) {
  const Value rows = pivots - 1;
  check((rows < 0) | (rows >= size_like(rows, factors.size(-2))), {Violation::BadValue});
  return {widen(factors), rows};
}

Value solve(const Lu& lu, V b, bool left, bool of_adjoint) {
  return left ? lu.solve(widen(b), of_adjoint) : adjoint(lu.solve(adjoint(widen(b)), !of_adjoint));
}

Values unpack(const Lu& lu, bool want_factors, bool want_permutation) {
  const Value a = lu.factors;
  const int64_t rows = a.size(-2), k = std::min(rows, a.size(-1));
  const Value tall = narrow(a, a.rank() - 1, 0, k);
  return {want_permutation ? unsqueeze(positions(rows), 1) == unsqueeze(lu.order(), a.rank() - 2)
                           : Value(),
          want_factors ? lower_part(tall, -1) + identity(tall.shape(), a.dtype()) : Value(),
          want_factors ? upper_part(narrow(a, a.rank() - 2, 0, k)) : Value()};
}

// The factors of a determinant: the diagonal of U, negated for each swap.
Value signed_diagonal(const Lu& lu) {
  const Value d = diagonal(lu.factors);
  return where(lu.pivots != positions(lu.pivots, d.rank() - 1), -d, d);
}

Values cholesky_and_info(V a, bool upper) {
  const Value factor = cholesky(upper ? adjoint(a) : a);
  return {upper ? adjoint(factor) : factor, first_failure(isnan(diagonal(factor)))};
}

Value solve_cholesky(V b, V factor, bool upper) {
  const Value low = upper ? adjoint(factor) : factor;
  return solve_triangular(adjoint(low), solve_triangular(low, b, false), true);
}

Householder given_reflectors(V packed, V scales) {
  TORCH_CHECK(
      checked_matrix(packed).rank() == scales.rank() + 1 && packed.dtype() == scales.dtype() &&
          batch_of(packed) == scales.shape().slice(0, scales.rank() - 1) &&
          scales.size(-1) <= std::min(packed.size(-2), packed.size(-1)),
      current_origin(), ": tau of ", info(scales.dtype()).name, to_sizes(scales.shape()),
      " does not go with reflectors of ", info(packed.dtype()).name, to_sizes(packed.shape()));
  return {widen(packed), widen(scales)};
}

Value cross(V a, V b, int64_t dim) {
  const int64_t axis = axis_of(a, dim);
  const auto turned = [&](V x, int64_t by) {
    return narrow(concat({widen(x), widen(x)}, axis), axis, by, 3);
  };
  return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1);
}

// PyTorch's derivatives expect those of the transpose, where its own kernels save a copy by that.
Lu factors_of_determinant(const Tensor& a) {
  return Lu::of(widen(read(a.is_contiguous() && !a.is_complex() ? a.mT() : a)));
}

const OpFamily kLinalg([] {
  structured<structured_linalg_lu_factor_ex>(
      "linalg_lu_factor_ex", [](Call& call, V a, bool pivoting, bool check_errors) {
        const Lu lu = Lu::of(checked_matrix(a), pivoting);
        finish_checked(call, {lu.factors, lu.pivots + 1, singular_pivot(lu)}, check_errors,
                       "torch.linalg.lu_factor_ex");
      });
  structured<structured_linalg_lu>("linalg_lu", [](V a, bool pivoting) {
    return unpack(Lu::of(checked_matrix(a), pivoting), true, pivoting);
  });
  structured<structured_lu_unpack>(
      "lu_unpack", [](V factors, V pivots, bool want_factors, bool want_permutation) {
        return unpack(given_lu(factors, pivots), want_factors, want_permutation);
      });
  structured<structured_linalg_lu_solve>(
      "linalg_lu_solve", [](V factors, V pivots, V b, bool left, bool of_adjoint) {
        return solve(given_lu(factors, pivots), b, left, of_adjoint);
      });
  structured<structured__linalg_solve_ex>("_linalg_solve_ex", [](Call& call, const Tensor& a,
                                                                 const Tensor& b, bool left,
                                                                 bool check_errors) {
    const Lu lu = Lu::of(widen(read(a)));
    const Value x = solve(
        lu, read(at::native::linalg_solve_is_vector_rhs(a, b) ? b.unsqueeze(-1) : b), left, false);
    finish_checked(call, {x, lu.factors, lu.pivots + 1, singular_pivot(lu)}, check_errors,
                   "torch.linalg.solve_ex");
  });
  structured<structured_linalg_inv_ex>("linalg_inv_ex", [](Call& call, V a, bool check_errors) {
    const Lu lu = Lu::of(widen(a));
    finish_checked(call, {lu.solve(identity(a.shape(), wide(a.dtype()))), singular_pivot(lu)},
                   check_errors, "linalg.inv_ex");
  });
  structured<structured__linalg_det>("_linalg_det", [](const Tensor& a) {
    const Lu lu = factors_of_determinant(a);
    return Values{reduce(Op::Mul, signed_diagonal(lu), {a.dim() - 2}), lu.factors, lu.pivots + 1};
  });
  structured<structured__linalg_slogdet>("_linalg_slogdet", [](const Tensor& a) {
    const Lu lu = factors_of_determinant(a);
    const Value d = signed_diagonal(lu);
    return Values{reduce(Op::Mul, sign(d), {d.rank() - 1}), sum(log(abs(d)), {d.rank() - 1}),
                  lu.factors, lu.pivots + 1};
  });

  structured<structured_linalg_cholesky_ex>("linalg_cholesky_ex", [](Call& call, V a, bool upper,
                                                                     bool check_errors) {
    finish_checked(call, cholesky_and_info(widen(a), upper), check_errors, "linalg.cholesky_ex");
  });
#if __has_include(<ATen/ops/cholesky.h>)  // Torch 2.14 removed it.
  lower("cholesky", [](const Tensor& a, bool upper) { return at::linalg_cholesky(a, upper); });
#endif
  lower("_cholesky_solve_helper", [](Call& call, V b, V factor, bool upper) {
    return column_major(
        call, solve_cholesky(right_hand_side(factor, b), square_matrix(factor), upper), b.dtype());
  });
  lower("cholesky_inverse", [](Call& call, V factor, bool upper) {
    const Value a = square_matrix(factor);
    check(diagonal(a) == 0, {Violation::BadValue});
    return column_major(call, solve_cholesky(identity(a.shape(), a.dtype()), a, upper),
                        factor.dtype());
  });

  lower("linalg_solve_triangular", [](Call& call, V matrix, V given, bool upper, bool left,
                                      bool unit) {
    const Value a = square_matrix(matrix), b = right_hand_side(matrix, given, left);
    return column_major(call,
                        left ? solve_triangular(a, b, upper, unit)
                             : adjoint(solve_triangular(adjoint(a), adjoint(b), !upper, unit)),
                        given.dtype());
  });
  structured<structured_triangular_solve>(
      "triangular_solve", [](V b, V matrix, bool upper, bool transposed, bool unit) {
        const Value a = square_matrix(matrix);
        return Values{solve_triangular(transposed ? swap_last_axes(a) : a, widen(b),
                                       upper != transposed, unit),
                      a};
      });

  lower("geqrf", [](Call& call, V a) {
    const Householder qr = Householder::of(checked_matrix(a));
    return Values{column_major(call, qr.packed, a.dtype()), convert(qr.scales, a.dtype())};
  });
  structured<structured_linalg_qr>("linalg_qr", [](V a, std::string_view mode) {
    const Householder qr = Householder::of(widen(a));
    const int64_t k = mode == "complete" ? a.size(-2) : std::min(a.size(-2), a.size(-1));
    return Values{mode == "r" ? Value() : qr.columns(k),
                  upper_part(narrow(qr.packed, a.rank() - 2, 0, k))};
  });
  lower("linalg_householder_product", [](Call& call, V packed, V scales) {
    const Householder q = given_reflectors(packed, scales);
    TORCH_CHECK(packed.size(-2) >= packed.size(-1),
                "torch.linalg.householder_product: input.shape[-2] must be greater than or equal "
                "to input.shape[-1]");
    return column_major(call, q.columns(packed.size(-1)), packed.dtype());
  });
  lower("ormqr", [](Call& call, V packed, V scales, V other, bool left, bool transposed) {
    const Householder q = given_reflectors(packed, scales);
    const Value b = right_hand_side(packed, other, left);
    TORCH_CHECK(batch_of(b) == batch_of(packed),
                "torch.ormqr: Expected batch dimensions of other to be those of input");
    return column_major(call,
                        left ? q.apply(b, transposed) : adjoint(q.apply(adjoint(b), !transposed)),
                        other.dtype());
  });

  structured<structured__linalg_eigh>(
      "_linalg_eigh", [](V self, std::string_view triangle, bool want_vectors) {
        const Value a =
            triangle == "U" || triangle == "u" ? adjoint(square_matrix(self)) : square_matrix(self);
        const Value half = lower_part(a, -1),
                    real_diagonal = upper_part(lower_part(convert(real_part(a), a.dtype())));
        const Spectrum spectrum = eigenvectors(half + adjoint(half) + real_diagonal, want_vectors);
        return Values{spectrum.values, spectrum.left};
      });
  structured<structured__linalg_svd>("_linalg_svd", [](V a, bool full, bool want_vectors) {
    const Spectrum spectrum = singular_vectors(checked_matrix(a), want_vectors, full);
    return Values{spectrum.left, spectrum.values, spectrum.right};
  });
  lower("linalg_matrix_exp",
        [](V a) { return a.numel() == 0 ? a : convert(exponential(square_matrix(a)), a.dtype()); });
  structured<structured_linalg_cross>("linalg_cross", cross);
});

}  // namespace
}  // namespace tpu::ops
