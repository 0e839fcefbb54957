// Dense linear algebra on batches of matrices, as loops that run on the device. Results follow
// LAPACK's conventions, and the methods are those of Golub and Van Loan's "Matrix Computations".
#pragma once

#include "ir/build/math.h"

namespace tpu::ops::matrix {

using ir::Value;
using V = const Value&;

ir::Dims batch_of(V a);
Value adjoint(V a);
Value diagonal(V a);
Value identity(const ir::Dims& shape, ir::DType dtype);
// With zeros outside the triangle that begins `offset` above the diagonal.
Value upper_part(V a, int offset = 0);
Value lower_part(V a, int offset = 0);
// At full precision, with the batches broadcast.
Value times(V a, V b);
// LAPACK's `info`: one more than the place of the first failure along the last axis, or 0.
Value first_failure(V failed);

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
Spectrum eigenvectors(V a);
// Descending, with a = left diag(values) adjoint(right).
Spectrum singular_vectors(V a, bool full);

Value exponential(V a);

}  // namespace tpu::ops::matrix
