// Dense linear algebra on batches of matrices, with LAPACK's conventions. A factorisation stays
// one node, so that each platform can choose how to compute it.
#pragma once

#include "ir/build/math.h"

namespace tpu::ir::matrix {

using V = const Value&;

inline int64_t rows_axis(V a) { return a.rank() - 2; }
inline int64_t columns_axis(V a) { return a.rank() - 1; }
inline Value row_numbers(V a) { return iota({a.size(-2), 1}, 0, DType::S32); }
inline Value column_numbers(V a) { return iota({1, a.size(-1)}, 1, DType::S32); }
inline Value scale(V a, V real_factor) { return a * convert(real_factor, a.dtype()); }

// These keep the rank, so that their results broadcast against matrices.
inline Value pick(V a, int64_t axis, V k) { return unsqueeze(gather(a, {axis}, {k}), axis); }
inline Value row(V a, V k) { return pick(a, rows_axis(a), k); }
inline Value column(V a, V k) { return pick(a, columns_axis(a), k); }
inline Value sum_down(V a) { return unsqueeze(sum(a, {rows_axis(a)}), rows_axis(a)); }
inline Value sum_across(V a) { return unsqueeze(sum(a, {columns_axis(a)}), columns_axis(a)); }
inline Value as_row(V vector) { return unsqueeze(vector, vector.rank() - 1); }

Dims batch_of(V a);
// The batch of `a`, followed by `last`.
Dims batch_and(V a, const Dims& last);
Value with_batch(V a, const Dims& batch);
// Cut, or extended with zeros.
Value corner(V a, int64_t rows, int64_t columns);
Value adjoint(V a);
Value diagonal(V a);
Value identity(const Dims& shape, DType dtype);
// With zeros outside the triangle that begins `offset` above the diagonal.
Value upper_part(V a, int offset = 0);
Value lower_part(V a, int offset = 0);
// At full precision, with the batches broadcast.
Value times(V a, V b);
// LAPACK's `info`: one more than the place of the first failure along the last axis, or 0.
Value first_failure(V failed);

// `p` may differ between the matrices of a batch.
Value swap_rows(V a, V k, V p);
// What lies in each of the rows of `a` after the first `count` swaps of the row `pivots`.
Value order_after_swaps(V a, V pivots, V count);

// The node that the functions below build.
Values linalg(const attr::Linalg& form, const Values& operands);

// Solves a x = b, reading one triangle of `a`.
Value solve_triangular(V a, V b, bool upper, bool unit_diagonal = false);
// From the lower triangle. Its diagonal is NaN from the first minor that is not positive definite.
Value cholesky(V a);

struct Lu {
  Value factors;
  Value pivots;  // The row that each was swapped with, counted from 0.

  static Lu of(V a, bool pivoting = true);
  // The row of the matrix that each row of the factors stands for.
  Value order() const;
  Value solve(V b, bool of_adjoint = false) const;
};

// Reflectors below the diagonal, and R on and above it.
struct Householder {
  Value packed, scales;

  static Householder of(V a);
  // Q, or its adjoint, times `b`.
  Value apply(V b, bool as_adjoint = false) const;
  Value columns(int64_t count) const;
};

struct Spectrum {
  Value left, values, right;
};
// Of a Hermitian matrix, ascending. The vectors are the columns of `left`.
Spectrum eigenvectors(V a, bool want_vectors);
// Descending, with a = left diag(values) right.
Spectrum singular_vectors(V a, bool want_vectors, bool full);

Value exponential(V a);

}  // namespace tpu::ir::matrix
