#include "lower/linalg.h"

#include <limits>

#include "ir/results.h"
#include "lower/factorisations.h"

namespace tpu::lower {
namespace {

using namespace ir;
using namespace ir::matrix;
using direct::magnitude;
using direct::number;
using direct::permute_rows;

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
      Values after = for_loop(number(seats() - 1), start, [&](V /*turn*/, const Values& now) {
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

Values eigh(V a) {
  const int64_t n = a.size(-1);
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
  const Sorted sorted = sort(reshape(values, batch_and(a, {n})), rows_axis(a), false);
  return {as_row(sorted.values), adjoint(permute_rows(scale(rows, 1 / lengths), sorted.indices))};
}

// Rotates the columns until they are orthogonal. Their lengths are then the singular values.
Values svd(V a, bool full) {
  const int64_t m = a.size(-2), n = a.size(-1);
  if (m < n) {
    const Values flipped = svd(adjoint(a), full);
    return {flipped[0], adjoint(flipped[2]), adjoint(flipped[1])};
  }
  const auto eye = [&](int64_t rows, int64_t columns) {
    return identity(batch_and(a, {rows, columns}), a.dtype());
  };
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
      sort(reshape(row_lengths(scaled_left) / drift * unit, batch_and(a, {n})), rows_axis(a), true);
  // Reflectors give directions even to the columns that have no length.
  const Values left = direct::householder(adjoint(permute_rows(scaled_left, sorted.indices)));
  const Value signs = corner(as_row(diagonal(left[0])), 1, full ? m : n);
  const Value basis = direct::reflect(left[0], eye(m, full ? m : n), left[1], false);
  return {as_row(sorted.values), basis * where(signs == 0, 1, sign(signs)),
          permute_rows(scale(right, 1 / drift), sorted.indices)};
}

Values expanded(const attr::Linalg& form, const Values& in) {
  using enum attr::Linalg::Kind;
  switch (form.kind) {
    case Cholesky:
      return {direct::cholesky(in[0])};
    case Lu:
      return direct::lu(in[0], form.pivoting);
    case Householder:
      return direct::householder(in[0]);
    case Eigh:
      return eigh(in[0]);
    case Svd:
      return svd(in[0], form.is_full);
    case SolveTriangular:
      return {direct::solve_triangular(in[0], in[1], form.upper, form.unit_diagonal)};
    case SolveLu:
      return {direct::solve_lu(in[0], in[1], in[2], form.adjoint)};
    case Reflect:
      return {direct::reflect(in[0], in[1], in[2], form.adjoint)};
  }
  fail("a Linalg of no known kind");
}

}  // namespace

Value expand_linalg(const Node& node, const Values& operands) {
  return tuple(
      expanded(node.as<attr::Linalg>(), operands).slice(0, std::ssize(result_types(node))));
}

}  // namespace tpu::lower
