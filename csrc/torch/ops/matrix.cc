#include "torch/ops/matrix.h"

#include <cmath>
#include <limits>

namespace tpu::ops::matrix {
namespace {

using namespace ir;

int64_t rows_axis(V a) { return a.rank() - 2; }
int64_t columns_axis(V a) { return a.rank() - 1; }
Value row_numbers(V a) { return iota({a.size(-2), 1}, 0, DType::S32); }
Value column_numbers(V a) { return iota({1, a.size(-1)}, 1, DType::S32); }
Value number(int64_t value) { return integer_scalar(value, DType::S32); }

// These keep the rank, so that their results broadcast against matrices.
Value pick(V a, int64_t axis, V k) { return unsqueeze(gather(a, {axis}, {k}), axis); }
Value row(V a, V k) { return pick(a, rows_axis(a), k); }
Value column(V a, V k) { return pick(a, columns_axis(a), k); }
Value sum_down(V a) { return unsqueeze(sum(a, {rows_axis(a)}), rows_axis(a)); }
Value sum_across(V a) { return unsqueeze(sum(a, {columns_axis(a)}), columns_axis(a)); }
Value as_row(V vector) { return unsqueeze(vector, vector.rank() - 1); }

Value replace(V a, int64_t axis, V k, V part) {
  return scatter(Op::Select, a, {axis}, {k}, squeeze(part, axis));
}

Dims shaped(Dims batch, const Dims& last) {
  batch.append(last);
  return batch;
}

Value with_batch(V a, const Dims& batch) {
  return broadcast_to(a, shaped(batch, {a.size(-2), a.size(-1)}));
}
Value scale(V a, V real_factor) { return a * convert(real_factor, a.dtype()); }

// `p` may differ between the matrices of a batch.
Value swap_rows(V a, V k, V p) {
  const Value at_p = row_numbers(a) == p;
  return where(row_numbers(a) == k, sum_down(where(at_p, a, 0)), where(at_p, row(a, k), a));
}

// Row i of the result is row order[i] of `a`.
Value permute_rows(V a, V order) {
  const Value index = broadcast_to(order, a.shape().slice(0, a.rank() - 1));
  Values coordinates;
  for (int64_t axis = 0; axis < rows_axis(a); ++axis)
    coordinates.push_back(iota(index.shape(), axis, DType::S32));
  coordinates.push_back(index);
  return gather(a, all_axes(a.rank() - 1), coordinates);
}

// The largest magnitude in each matrix, or 1. Dividing by it keeps squares in range.
Value magnitude(V a) {
  const Value size = amax(abs(a), {rows_axis(a), columns_axis(a)});
  return reshape(where(size > 0, size, 1), shaped(batch_of(a), {1, 1}));
}

// Jacobi's methods rotate rows in pairs, the first half against the second. A round-robin
// tournament brings every pair together once, and then every row back to its place.
class Tournament {
 public:
  Tournament(int64_t players, DType dtype) : half_((players + 1) / 2) {
    const bool is_double = real_dtype(dtype) == DType::F64;
    tolerance_ =
        is_double ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  }

  int64_t seats() const { return 2 * half_; }
  Value first(V a) const { return narrow(a, rows_axis(a), 0, half_); }
  Value second(V a) const { return narrow(a, rows_axis(a), half_, half_); }

  // The rotation that makes [alpha, gamma; conj(gamma), beta] diagonal.
  struct Rotation {
    Value cosine, sine, moved;
  };
  Rotation rotation(V alpha, V beta, V gamma) const {
    const Value negligible = tolerance_ * sqrt(abs(alpha)) * sqrt(abs(beta));
    const Value needed = abs(gamma) > negligible, zeta = (beta - alpha) / (2 * abs(gamma));
    const Value size = 1 / (abs(zeta) + sqrt(1 + zeta * zeta));
    const Value tangent = where(needed, where(zeta < 0, -size, size), 0),
                cosine = 1 / sqrt(1 + tangent * tangent);
    // Rounding keeps some pairs just above the tolerance for ever.
    return {cosine, scale(sign(gamma), cosine * tangent), amax(abs(gamma) > 4 * negligible)};
  }

  // Rotates the rows, and seats them for the next round.
  Value play(V a, const Rotation& r) const {
    const Value p = first(a), q = second(a);
    const Value rotated = concat(
        {scale(p, r.cosine) - r.sine * q, conj(r.sine) * p + scale(q, r.cosine)}, rows_axis(a));
    if (half_ == 1) return rotated;
    const Value seat = iota({seats()}, 0, DType::S32), half = number(half_);
    const Value front = where(seat == 1, half, maximum(seat - 1, 0));
    return gather(rotated, {rows_axis(a)},
                  {where(seat < half, front, where(seat == 2 * half - 1, half - 1, seat + 1))});
  }

  // Plays whole tournaments until one moves nothing. `round` also gives whether it moved anything.
  Values settle(Values state, const std::function<Values(const Values&)>& round) const {
    constexpr int kMostSweeps = 40;
    const int64_t count = state.size();
    state.append({constant(1, DType::Bool), constant(0, DType::S32)});
    const auto sweep = [&](const Values& before) {
      Values start = before.slice(0, count);
      start.push_back(constant(0, DType::Bool));
      Values after = for_loop(seats() - 1, start, [&](V /*turn*/, const Values& now) {
        Values next = round(now);
        next[count] = next[count] | now[count];
        return next;
      });
      after.push_back(before.back() + 1);
      return after;
    };
    return while_loop(
        state, [&](const Values& now) { return now[count] & (now.back() < kMostSweeps); }, sweep);
  }

 private:
  int64_t half_;
  double tolerance_;
};

Value row_lengths(V a) { return sqrt(sum_across(abs_squared(a))); }
Value corner(V a, int64_t rows, int64_t columns) {
  return resize(a, shaped(batch_of(a), {rows, columns}));
}

}  // namespace

Dims batch_of(V a) { return a.shape().slice(0, a.rank() - 2); }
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

Value solve_triangular(V a, V b, bool upper, bool unit_diagonal) {
  // Halving leaves most of the work to products.
  constexpr int64_t kLargestSubstituted = 256;
  const int64_t n = a.size(-1);
  const Value start = with_batch(b, broadcast_shapes(batch_of(a), batch_of(b)));
  if (n > kLargestSubstituted) {
    const auto part = [&](V x, int64_t axis, bool early) {
      return early == upper ? narrow(x, axis, n / 2, n - n / 2) : narrow(x, axis, 0, n / 2);
    };
    const auto block = [&](bool rows, bool columns) {
      return part(part(a, rows_axis(a), rows), columns_axis(a), columns);
    };
    const int64_t axis = rows_axis(start);
    const Value early =
        solve_triangular(block(true, true), part(start, axis, true), upper, unit_diagonal);
    const Value late = solve_triangular(block(false, false),
                                        part(start, axis, false) - times(block(false, true), early),
                                        upper, unit_diagonal);
    return upper ? concat({late, early}, axis) : concat({early, late}, axis);
  }
  return for_loop(n, {start}, [&](V turn, const Values& state) {
    const Value x = state[0], k = upper ? number(n - 1) - turn : turn, factors = column(a, k);
    const Value solved = unit_diagonal ? row(x, k) : row(x, k) / row(factors, k);
    const Value pending = upper ? row_numbers(a) < k : row_numbers(a) > k;
    return Values{where(pending, x - factors * solved, where(row_numbers(a) == k, solved, x))};
  })[0];
}

Value cholesky(V a) {
  return for_loop(a.size(-1), {zeros(a.shape(), a.dtype())}, [&](V k, const Values& state) {
    const Value factor = state[0];
    const Value rest = column(a, k) - sum_across(factor * conj(row(factor, k)));
    const Value square = real_part(row(rest, k)),
                root = convert(sqrt(where(square > 0, square, NAN)), a.dtype());
    const Value next = where(row_numbers(a) > k, rest / root, where(row_numbers(a) == k, root, 0));
    return Values{replace(factor, columns_axis(a), k, next)};
  })[0];
}

Lu Lu::of(V a, bool pivoting) {
  const int64_t steps = std::min(a.size(-2), a.size(-1));
  const Values done = for_loop(
      steps, {a, zeros(shaped(batch_of(a), {1, steps}), DType::S32)},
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
  return {done[0], reshape(done[1], shaped(batch_of(a), {steps}))};
}

Value Lu::order() const {
  const Dims batch = pivots.shape().slice(0, pivots.rank() - 1);
  const Value swapped = for_loop(pivots.size(-1), {with_batch(row_numbers(factors), batch)},
                                 [&](V k, const Values& state) {
                                   return Values{swap_rows(state[0], k, column(as_row(pivots), k))};
                                 })[0];
  return reshape(swapped, shaped(batch, {factors.size(-2)}));
}

Value Lu::solve(V b, bool of_adjoint) const {
  const Value right = with_batch(b, broadcast_shapes(batch_of(factors), batch_of(b)));
  if (!of_adjoint) {
    return solve_triangular(
        factors, solve_triangular(factors, permute_rows(right, order()), false, true), true);
  }
  const Value a = adjoint(factors),
              x = solve_triangular(a, solve_triangular(a, right, false), true, true);
  return permute_rows(x, sort(order(), pivots.rank() - 1, false).indices);
}

Householder Householder::of(V a) {
  const int64_t steps = std::min(a.size(-2), a.size(-1));
  const Values done = for_loop(
      steps, {a, zeros(shaped(batch_of(a), {1, steps}), a.dtype())}, [&](V k, const Values& state) {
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
  return {done[0], reshape(done[1], shaped(batch_of(a), {steps}))};
}

Value Householder::apply(V b, bool as_adjoint) const {
  const int64_t steps = scales.size(-1);
  return for_loop(steps, {b}, [&](V turn, const Values& state) {
    const Value x = state[0], k = as_adjoint ? turn : number(steps - 1) - turn,
                rows = row_numbers(packed);
    const Value v = where(rows > k, column(packed, k), convert(rows == k, b.dtype())),
                tau = column(as_row(scales), k);
    return Values{x - (as_adjoint ? conj(tau) : tau) * v * sum_down(conj(v) * x)};
  })[0];
}

Value Householder::columns(int64_t count) const {
  return apply(identity(shaped(batch_of(packed), {packed.size(-2), count}), packed.dtype()));
}

Spectrum eigenvectors(V a) {
  const int64_t n = a.size(-1);
  if (a.numel() == 0) return {a, real_part(diagonal(a))};
  const Tournament tournament(n, a.dtype());
  const Value unit = magnitude(a),
              start = corner(scale(a, 1 / unit), tournament.seats(), tournament.seats());
  const Values done =
      tournament.settle({start, identity(start.shape(), a.dtype())}, [&](const Values& state) {
        const Value x = state[0], own = unsqueeze(real_part(diagonal(x)), x.rank() - 1);
        const int64_t half = tournament.seats() / 2;
        const Value between =
            unsqueeze(diagonal(narrow(x, columns_axis(x), half, half)), x.rank() - 1);
        const auto rotation =
            tournament.rotation(tournament.first(own), tournament.second(own), between);
        const Value next = tournament.play(adjoint(tournament.play(x, rotation)), rotation);
        return Values{next, tournament.play(state[1], rotation), rotation.moved};
      });
  // Rounding lets the vectors' lengths drift, and the values with them.
  const Value rows = corner(done[1], n, n), lengths = row_lengths(rows);
  const Value values = unsqueeze(real_part(diagonal(corner(done[0], n, n))), a.rank() - 1) * unit /
                       (lengths * lengths);
  const Sorted sorted = sort(reshape(values, shaped(batch_of(a), {n})), rows_axis(a), false);
  return {adjoint(permute_rows(scale(rows, 1 / lengths), sorted.indices)), sorted.values};
}

// Rotates the columns until they are orthogonal. Their lengths are then the singular values.
Spectrum singular_vectors(V a, bool full) {
  const int64_t m = a.size(-2), n = a.size(-1);
  if (m < n) {
    const Spectrum flipped = singular_vectors(adjoint(a), full);
    return {flipped.right, flipped.values, flipped.left};
  }
  const auto eye = [&](int64_t rows, int64_t columns) {
    return identity(shaped(batch_of(a), {rows, columns}), a.dtype());
  };
  if (a.numel() == 0) return {eye(m, full ? m : n), real_part(diagonal(a)), eye(n, n)};
  const Tournament tournament(n, a.dtype());
  const Value unit = magnitude(a),
              start = corner(adjoint(scale(a, 1 / unit)), tournament.seats(), m);
  const Values done =
      tournament.settle({start, eye(tournament.seats(), n)}, [&](const Values& state) {
        const Value p = tournament.first(state[0]), q = tournament.second(state[0]);
        const auto rotation = tournament.rotation(
            sum_across(abs_squared(p)), sum_across(abs_squared(q)), sum_across(p * conj(q)));
        return Values{tournament.play(state[0], rotation), tournament.play(state[1], rotation),
                      rotation.moved};
      });
  const Value scaled_left = corner(done[0], n, m), right = corner(done[1], n, n),
              drift = row_lengths(right);
  const Sorted sorted =
      sort(reshape(row_lengths(scaled_left) / drift * unit, shaped(batch_of(a), {n})), rows_axis(a),
           true);
  // Reflectors give directions even to the columns that have no length.
  const Householder left = Householder::of(adjoint(permute_rows(scaled_left, sorted.indices)));
  const Value signs = resize(as_row(diagonal(left.packed)), shaped(batch_of(a), {1, full ? m : n}));
  return {left.columns(full ? m : n) * where(signs == 0, 1, sign(signs)), sorted.values,
          adjoint(permute_rows(scale(right, 1 / drift), sorted.indices))};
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

}  // namespace tpu::ops::matrix
