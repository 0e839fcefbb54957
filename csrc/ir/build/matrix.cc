#include "ir/build/matrix.h"

#include <cmath>

#include "ir/results.h"

namespace tpu::ir::matrix {
namespace {

using Kind = attr::Linalg::Kind;

Value as_vector(V row) { return squeeze(row, rows_axis(row)); }

Value apply_factors(const attr::Linalg& form, Values operands) {
  const Dims batch = broadcast_shapes(batch_of(operands[0]), batch_of(operands[1]));
  for (Value& x : operands) x = with_batch(x, batch);
  const auto is_empty = [](V x) { return x.numel() == 0; };
  return std::ranges::any_of(operands, is_empty) ? operands[1] : linalg(form, operands)[0];
}

// Without elements, only bases of vectors have any.
Values factorise(const attr::Linalg& form, V a) {
  Values results = linalg(form, {a});
  if (a.numel() == 0) {
    for (Value& x : results) x = identity(x.shape(), x.dtype());
  }
  return results;
}

}  // namespace

Dims batch_of(V a) { return a.shape().slice(0, a.rank() - 2); }

Dims batch_and(V a, const Dims& last) {
  Dims shape = batch_of(a);
  shape.append(last);
  return shape;
}

Value with_batch(V a, const Dims& batch) {
  Dims shape = batch;
  shape.append({a.size(-2), a.size(-1)});
  return broadcast_to(a, shape);
}

Value corner(V a, int64_t rows, int64_t columns) {
  return resize(a, batch_and(a, {rows, columns}));
}

Value adjoint(V a) { return conj(swap_last_axes(a)); }
Value upper_part(V a, int offset) {
  return where(column_numbers(a) - row_numbers(a) >= offset, a, 0);
}
Value lower_part(V a, int offset) {
  return where(column_numbers(a) - row_numbers(a) <= offset, a, 0);
}

Value diagonal(V a) {
  const Value k = iota({std::min(a.size(-2), a.size(-1))}, 0, DType::S32);
  return gather(a, {rows_axis(a), columns_axis(a)}, {k, k});
}

Value identity(const Dims& shape, DType dtype) {
  return convert(
      iota(shape, shape.size() - 2, DType::S32) == iota(shape, shape.size() - 1, DType::S32),
      dtype);
}

Value times(V a, V b) {
  const Dims batch = broadcast_shapes(batch_of(a), batch_of(b));
  return matmul(with_batch(a, batch), with_batch(b, batch), Precision::Highest);
}

Value first_failure(V failed) {
  const int64_t axis = failed.rank() - 1;
  const Value none = highest(DType::S32);
  const Value first = amin(where(failed, iota(failed.shape(), axis, DType::S32) + 1, none), {axis});
  return where(first == none, 0, first);
}

Value swap_rows(V a, V k, V p) {
  const Value at_p = row_numbers(a) == p;
  return where(row_numbers(a) == k, sum_down(where(at_p, a, 0)), where(at_p, row(a, k), a));
}

Value order_after_swaps(V a, V pivots, V count) {
  return for_loop(count, {with_batch(row_numbers(a), batch_of(pivots))},
                  [&](V k, const Values& state) {
                    return Values{swap_rows(state[0], k, column(pivots, k))};
                  })[0];
}

Values linalg(const attr::Linalg& form, const Values& operands) {
  const Value& a = operands[0];
  require_kind(a.dtype(), kInexact);
  for (V x : operands) {
    TPU_REQUIRE(x.rank() >= 2 && batch_of(x) == batch_of(a),
                "expected matrices of one batch, but got ", a.shape(), " and ", x.shape());
  }
  if (form.applies_factors()) {
    const Value& b = operands[1];
    TPU_REQUIRE(b.dtype() == a.dtype() && b.size(-2) == a.size(-2), "factors of ",
                info(a.dtype()).name, a.shape(), " do not go with ", info(b.dtype()).name,
                b.shape());
  }
  return make_several(Op::Linalg, operands, form);
}

Value solve_triangular(V a, V b, bool upper, bool unit_diagonal) {
  return apply_factors(
      {.kind = Kind::SolveTriangular, .upper = upper, .unit_diagonal = unit_diagonal}, {a, b});
}

Value cholesky(V a) { return factorise({.kind = Kind::Cholesky}, a)[0]; }

Lu Lu::of(V a, bool pivoting) {
  const Values results = factorise({.kind = Kind::Lu, .pivoting = pivoting}, a);
  return {results[0], as_vector(results[1])};
}

Value Lu::order() const {
  const Value rows =
      pivots.numel() == 0
          ? with_batch(row_numbers(factors), batch_of(as_row(pivots)))
          : order_after_swaps(factors, as_row(pivots), integer_scalar(pivots.size(-1), DType::S32));
  return squeeze(rows, columns_axis(rows));
}

Value Lu::solve(V b, bool of_adjoint) const {
  return apply_factors({.kind = Kind::SolveLu, .adjoint = of_adjoint},
                       {factors, b, as_row(pivots)});
}

Householder Householder::of(V a) {
  const Values results = factorise({.kind = Kind::Householder}, a);
  return {results[0], as_vector(results[1])};
}

Value Householder::apply(V b, bool as_adjoint) const {
  return apply_factors({.kind = Kind::Reflect, .adjoint = as_adjoint}, {packed, b, as_row(scales)});
}

Value Householder::columns(int64_t count) const {
  return apply(identity(batch_and(packed, {packed.size(-2), count}), packed.dtype()));
}

Spectrum eigenvectors(V a, bool want_vectors) {
  const Values results = factorise({.kind = Kind::Eigh, .has_vectors = want_vectors}, a);
  return {want_vectors ? results[1] : Value(), as_vector(results[0])};
}

Spectrum singular_vectors(V a, bool want_vectors, bool full) {
  const Values results = factorise(
      {.kind = Kind::Svd, .has_vectors = want_vectors, .is_full = want_vectors && full}, a);
  if (!want_vectors) return {.values = as_vector(results[0])};
  return {results[1], as_vector(results[0]), results[2]};
}

// Taylor's series of a / 2^s, squared s times.
Value exponential(V a) {
  const int degree = real_dtype(a.dtype()) == DType::F64 ? 24 : 14;
  const Value norm = unsqueeze(amax(sum_down(abs(a)), {columns_axis(a)}), columns_axis(a));
  const Value squarings = where(isfinite(norm), maximum(ceil(log(norm) / std::log(2.0)) - 1, 0), 0);
  const Value small = scale(a, pow(2, -squarings)), eye = identity(a.shape(), a.dtype());
  const Value series = for_loop(degree, {eye}, [&](V turn, const Values& state) {
    return Values{eye + times(small, state[0]) / convert(degree - turn, a.dtype())};
  })[0];
  return for_loop(amax(squarings), {series}, [&](V turn, const Values& state) {
    return Values{where(turn < squarings, times(state[0], state[0]), state[0])};
  })[0];
}

}  // namespace tpu::ir::matrix
