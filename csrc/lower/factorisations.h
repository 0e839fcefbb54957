// LAPACK's direct methods, after Golub and Van Loan's "Matrix Computations". Each halves its
// problem, which leaves most of the work to products, and solves the small ones with a loop.
// They mean what attr::Linalg says.
#pragma once

#include "ir/build/matrix.h"

namespace tpu::lower::direct {

using ir::Value;
using ir::Values;
using ir::matrix::V;

// A closed graph has no run-time scalars.
inline Value number(int64_t value) { return ir::integer_constant(value, ir::DType::S32); }
// Row i of the result is row order[i] of `a`.
Value permute_rows(V a, V order);
// The largest magnitude in each matrix, or 1. Dividing by it keeps squares in range.
Value magnitude(V a);

Value solve_triangular(V a, V b, bool upper, bool unit_diagonal = false);
Value cholesky(V a);
Values lu(V a, bool pivoting);
Value solve_lu(V factors, V b, V pivots, bool of_adjoint);
Values householder(V a);
Value reflect(V packed, V b, V scales, bool as_adjoint);

}  // namespace tpu::lower::direct
