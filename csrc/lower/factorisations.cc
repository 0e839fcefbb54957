#include "lower/factorisations.h"

#include <cmath>

namespace tpu::lower::direct {
namespace {

using namespace ir;
using namespace ir::matrix;

// A side of the matrix unit.
constexpr int64_t kLargestLoop = 128;

// Where to halve a problem, so that the first part is whole tiles.
int64_t half_of(int64_t size) {
  return (size / 2 + kLargestLoop - 1) / kLargestLoop * kLargestLoop;
}

Value top(V a, int64_t count) { return narrow(a, rows_axis(a), 0, count); }
Value below(V a, int64_t count) { return narrow(a, rows_axis(a), count, a.size(-2) - count); }
Value left(V a, int64_t count) { return narrow(a, columns_axis(a), 0, count); }
Value right_of(V a, int64_t count) { return narrow(a, columns_axis(a), count, a.size(-1) - count); }
Value stacked(V a, V b) { return concat({a, b}, rows_axis(a)); }
Value beside(V a, V b) { return concat({a, b}, columns_axis(a)); }

Value order_of(V a, V pivots) {
  return squeeze(order_after_swaps(a, pivots, number(pivots.size(-1))), columns_axis(a));
}

Value substitute(V a, V b, bool upper, bool unit_diagonal) {
  const int64_t n = a.size(-1);
  return for_loop(number(n), {b}, [&](V turn, const Values& state) {
    const Value x = state[0], k = upper ? number(n - 1) - turn : turn, factors = column(a, k);
    const Value solved = unit_diagonal ? row(x, k) : row(x, k) / row(factors, k);
    const Value pending = upper ? row_numbers(a) < k : row_numbers(a) > k;
    return Values{where(pending, x - factors * solved, where(row_numbers(a) == k, solved, x))};
  })[0];
}

Value cholesky_by_columns(V a) {
  return for_loop(number(a.size(-1)), {zeros(a.shape(), a.dtype())}, [&](V k, const Values& state) {
    const Value factor = state[0];
    const Value rest = column(a, k) - sum_across(factor * conj(row(factor, k)));
    const Value square = real_part(row(rest, k)),
                root = convert(sqrt(where(square > 0, square, NAN)), a.dtype());
    const Value next = where(row_numbers(a) > k, rest / root, where(row_numbers(a) == k, root, 0));
    return Values{
        scatter(Op::Select, factor, {columns_axis(a)}, {k}, squeeze(next, columns_axis(a)))};
  })[0];
}

Values eliminate(V a, bool pivoting) {
  const int64_t steps = std::min(a.size(-2), a.size(-1));
  return for_loop(
      number(steps), {a, zeros(batch_and(a, {1, steps}), DType::S32)},
      [&](V k, const Values& state) {
        const Value rows = row_numbers(a), columns = column_numbers(a),
                    candidates = column(state[0], k);
        Value size = is(a.dtype(), kComplex) ? abs(real(candidates)) + abs(imag(candidates))
                                             : abs(candidates);
        size = where((pivoting ? rows >= k : rows == k), where(isnan(size), 0, size), -1);
        const Value best = unreduce(amax(size, {rows_axis(a)}), size, {rows_axis(a)});
        const Value p = unsqueeze(
            amin(where(size == best, rows, highest(DType::S32)), {rows_axis(a)}), rows_axis(a));

        const Value x = swap_rows(state[0], k, p), top = row(x, k), pivot = column(top, k);
        const Value multipliers = column(x, k) / where(pivot == 0, 1, pivot);
        const Value eliminated =
            where(columns > k, x - multipliers * top, where(columns == k, multipliers, x));
        return Values{where(rows > k, eliminated, x),
                      where(column_numbers(state[1]) == k, p, state[1])};
      });
}

Values reflect_columns(V a) {
  const int64_t steps = std::min(a.size(-2), a.size(-1));
  return for_loop(
      number(steps), {a, zeros(batch_and(a, {1, steps}), a.dtype())},
      [&](V k, const Values& state) {
        const Value x = state[0], rows = row_numbers(a), columns = column_numbers(a);
        const Value whole = where(rows >= k, column(x, k), 0), alpha = row(whole, k),
                    unit = magnitude(whole);
        const Value length = unit * sqrt(sum_down(abs_squared(scale(whole, 1 / unit))));
        const Value beta = convert(where(real_part(alpha) < 0, length, -length), a.dtype());
        const Value is_done =
            (sum_down(where(rows > k, abs(whole), 0)) == 0) & (alpha == conj(alpha));
        const Value tau = where(is_done, 0, (beta - alpha) / beta);
        const Value v = where(rows == k, 1, where(is_done | (rows < k), 0, whole / (alpha - beta)));
        const Value packed = where(rows > k, v, where((rows == k) & ~is_done, beta, x));
        return Values{where(columns > k, x - conj(tau) * v * sum_down(conj(v) * x),
                            where(columns == k, packed, x)),
                      where(column_numbers(state[1]) == k, tau, state[1])};
      });
}

}  // namespace

Value permute_rows(V a, V order) {
  const Value index = broadcast_to(order, a.shape().slice(0, a.rank() - 1));
  Values coordinates;
  for (int64_t axis = 0; axis < rows_axis(a); ++axis)
    coordinates.push_back(iota(index.shape(), axis, DType::S32));
  coordinates.push_back(index);
  return gather(a, all_axes(a.rank() - 1), coordinates);
}

Value magnitude(V a) {
  const Value size = amax(abs(a), {rows_axis(a), columns_axis(a)});
  return reshape(where(size > 0, size, 1), batch_and(a, {1, 1}));
}

Value solve_triangular(V a, V b, bool upper, bool unit_diagonal) {
  if (a.size(-1) <= kLargestLoop) return substitute(a, b, upper, unit_diagonal);
  const int64_t h = half_of(a.size(-1));
  const Value first = left(top(a, h), h), last = right_of(below(a, h), h);
  const auto solve = [&](V part, V x) {
    return direct::solve_triangular(part, x, upper, unit_diagonal);
  };
  if (upper) {
    const Value x = solve(last, below(b, h));
    return stacked(solve(first, top(b, h) - times(right_of(top(a, h), h), x)), x);
  }
  const Value x = solve(first, top(b, h));
  return stacked(x, solve(last, below(b, h) - times(left(below(a, h), h), x)));
}

Value cholesky(V a) {
  const int64_t n = a.size(-1), h = half_of(n);
  if (n <= kLargestLoop) return cholesky_by_columns(a);
  const Value first = direct::cholesky(left(top(a, h), h));
  const Value rest = adjoint(direct::solve_triangular(first, adjoint(left(below(a, h), h)), false));
  const Value last = direct::cholesky(right_of(below(a, h), h) - times(rest, adjoint(rest)));
  return stacked(corner(first, h, n), beside(rest, last));
}

Values lu(V a, bool pivoting) {
  const int64_t steps = std::min(a.size(-2), a.size(-1)), h = half_of(steps);
  if (steps <= kLargestLoop) return eliminate(a, pivoting);
  const Values first = lu(left(a, h), pivoting);
  const Value rest = permute_rows(right_of(a, h), order_of(a, first[1])), low = below(first[0], h);
  const Value high = direct::solve_triangular(top(first[0], h), top(rest, h), false, true);
  const Values last = lu(below(rest, h) - times(low, high), pivoting);
  return {stacked(beside(top(first[0], h), high),
                  beside(permute_rows(low, order_of(low, last[1])), last[0])),
          beside(first[1], last[1] + number(h))};
}

Value solve_lu(V factors, V b, V pivots, bool of_adjoint) {
  const Value order = order_of(factors, pivots), a = of_adjoint ? adjoint(factors) : factors;
  const Value y =
      direct::solve_triangular(a, of_adjoint ? b : permute_rows(b, order), false, !of_adjoint);
  const Value x = direct::solve_triangular(a, y, true, of_adjoint);
  return of_adjoint ? permute_rows(x, sort(order, rows_axis(b), false).indices) : x;
}

Values householder(V a) {
  const int64_t steps = std::min(a.size(-2), a.size(-1)), h = half_of(steps);
  if (steps <= kLargestLoop) return reflect_columns(a);
  const Values first = householder(left(a, h));
  const Value rest = reflect(first[0], right_of(a, h), first[1], true);
  const Values last = householder(below(rest, h));
  return {beside(first[0], stacked(top(rest, h), last[0])), beside(first[1], last[1])};
}

// A block of reflectors v with scales t is 1 - v (1 + t u)^-1 t v*, where u is what lies above the
// diagonal of v* v.
Value reflect(V packed, V b, V scales, bool as_adjoint) {
  const int64_t steps = scales.size(-1), h = half_of(steps);
  if (steps > kLargestLoop) {
    const auto early = [&](V x) { return reflect(packed, x, left(scales, h), as_adjoint); };
    const auto late = [&](V x) {
      return stacked(top(x, h), reflect(right_of(below(packed, h), h), below(x, h),
                                        right_of(scales, h), as_adjoint));
    };
    return as_adjoint ? late(early(b)) : early(late(b));
  }
  const Value columns = left(packed, steps);
  const Value v = lower_part(columns, -1) + identity(columns.shape(), b.dtype());
  const Value t = as_adjoint ? adjoint(scales) : swap_last_axes(scales);
  return b - times(v, substitute(t * times(adjoint(v), v), t * times(adjoint(v), b), !as_adjoint,
                                 /*unit_diagonal=*/true));
}

}  // namespace tpu::lower::direct
