#include "lower/attention.h"

#include "ir/build/math.h"
#include "ir/results.h"

namespace tpu::lower {
namespace {

using namespace ir;

constexpr int64_t kTile = 512;

Value integer(int64_t value) { return integer_constant(value, DType::S32); }
Value per_row(const Value& row, const Value& x) { return unreduce(row, x, {3}); }
// A row that may attend to nothing gives zeros, not NaN.
Value finite_peak(const Value& peak) { return where(peak == lowest(peak.dtype()), 0, peak); }
Value nonzero_total(const Value& total) { return where(total == 0, 1, total); }

// Some queries against some keys. `in` holds those alone, from `row` and from `column` on.
class Tile {
 public:
  Tile(Attention attention, Value row, Value column)
      : in_(std::move(attention)), row_(std::move(row)), column_(std::move(column)) {
    if (!in_.key_count) return;
    for (Value* x : {&in_.key, &in_.value})
      *x = where(iota(x->shape(), 2, DType::S32) + column_ < in_.key_count, *x, 0);
  }

  Value rows(const Value& scores) const { return iota(scores.shape(), 2, DType::S32) + row_; }
  Value columns(const Value& scores) const { return iota(scores.shape(), 3, DType::S32) + column_; }

  Value scores() const {
    Value x = times_keys(in_.query, swap_last_axes(in_.key)) * in_.scale;
    const auto keep = [&](const Value& visible) { x = where(visible, x, lowest(x.dtype())); };
    if (in_.bias) x = x + convert(in_.bias, x.dtype());
    if (in_.key_count) keep(columns(x) < in_.key_count);
    if (in_.ahead != Attention::kUnlimited) keep(columns(x) <= rows(x) + integer(in_.ahead));
    if (in_.behind != Attention::kUnlimited) keep(rows(x) <= columns(x) + integer(in_.behind));
    if (in_.query_segments) {
      keep(broadcast(in_.query_segments, x.shape(), {0, 2}) ==
           broadcast(in_.key_segments, x.shape(), {0, 3}));
    }
    return x;
  }

  Value mix(const Value& weights) const { return times_keys(weights, in_.value); }

  // This tile's share of the gradients of the query, the key and the value.
  Values gradients(const Value& scores) const {
    const Value weights = exp(scores - per_row(in_.log_sum_exp, scores));
    const Value weights_grad = times_keys(in_.output_grad, swap_last_axes(in_.value));
    const Value expected = sum(widen(in_.output_grad) * widen(in_.output), {3});
    const Value scores_grad = weights * (weights_grad - per_row(expected, scores)) * in_.scale;
    const auto over_rows = [&](const Value& a, const Value& b) {
      return matmul(swap_last_axes(grouped(a)), grouped(b), in_.precision);
    };
    return {times_keys(scores_grad, in_.key), over_rows(scores_grad, in_.query),
            over_rows(weights, in_.output_grad)};
  }

 private:
  // The queries that share a key head are the rows of one product.
  Value grouped(const Value& x) const {
    const int64_t heads = in_.key.size(1);
    return reshape(convert(x, in_.query.dtype()),
                   {x.size(0), heads, x.size(1) / heads * x.size(2), x.size(3)});
  }
  Value times_keys(const Value& x, const Value& keys) const {
    return reshape(matmul(grouped(x), keys, in_.precision),
                   {x.size(0), x.size(1), x.size(2), keys.size(3)});
  }

  Attention in_;
  Value row_, column_;
};

// A window of `x`. What is cheap to compute, as masks mostly are, is computed for the window alone.
Value window_of(const Value& x, const Values& start, const Dims& shape, int depth = 0) {
  constexpr int kDeepest = 12;
  if (x.rank() == 0 || x.shape() == shape) return x;
  if (depth < kDeepest && is_elementwise(x->op)) {
    Values operands;
    for (const Value& operand : x->operands)
      operands.push_back(window_of(operand, start, shape, depth + 1));
    return make(x->op, x.dtype(), shape, std::move(operands), x->attributes);
  }
  const auto of_operand = [&](const Dims& axes) {
    Values inner;
    for (const int64_t axis : axes) inner.push_back(start[axis]);
    return window_of(x->operands[0], inner, select_axes(shape, axes), depth + 1);
  };
  if (x->op == Op::Broadcast) {
    const Dims& axes = x->as<attr::Broadcast>().axes;
    return broadcast(of_operand(axes), shape, axes);
  }
  if (x->op == Op::Reshape) {
    // It may only add axes of one element.
    Dims kept;
    const Dims& inner = x->operands[0].shape();
    for (int64_t axis = 0; axis < x.rank() && kept.size() < inner.size(); ++axis) {
      if (x.size(axis) == inner[kept.size()]) kept.push_back(axis);
    }
    if (kept.size() == inner.size()) return reshape(of_operand(kept), shape);
  }
  return dynamic_slice(x, start, shape);
}

Values place_along(const Value& x, int64_t axis, const Value& start) {
  Values place(x.rank(), integer(0));
  place[axis] = start;
  return place;
}

Value part_of(const Value& x, int64_t axis, const Value& start) {
  if (!x) return x;
  Dims shape = x.shape();
  shape[axis] = kTile;
  return dynamic_slice(x, place_along(x, axis, start), shape);
}

Value with_part(const Value& x, const Value& part, const Value& start) {
  return dynamic_update(x, part, place_along(x, 2, start));
}

Value plus_part(const Value& x, const Value& part, const Value& start) {
  return with_part(x, part_of(x, 2, start) + part, start);
}

// The last tile along an axis overlaps the one before it, so that nothing has to be padded.
class Tiling {
 public:
  explicit Tiling(const Attention& attention) : in_(attention) {}

  Value first_row(const Value& row) const {
    return minimum(row, integer(in_.query.size(2) - kTile));
  }
  Value first_column(const Value& column) const {
    return minimum(column, integer(in_.key.size(2) - kTile));
  }

  Tile at(const Value& row, const Value& column) const {
    const Value top = first_row(row), left = first_column(column);
    Attention part = in_;
    for (Value* x : {&part.query, &part.output, &part.log_sum_exp, &part.output_grad})
      *x = part_of(*x, 2, top);
    for (Value* x : {&part.key, &part.value}) *x = part_of(*x, 2, left);
    part.query_segments = part_of(in_.query_segments, 1, top);
    part.key_segments = part_of(in_.key_segments, 1, left);
    if (const Value& bias = in_.bias) {
      const bool has_rows = bias.size(2) > 1, has_columns = bias.size(3) > 1;
      part.bias = window_of(
          bias,
          {integer(0), integer(0), has_rows ? top : integer(0), has_columns ? left : integer(0)},
          {bias.size(0), bias.size(1), has_rows ? kTile : 1, has_columns ? kTile : 1});
    }
    return {std::move(part), top, left};
  }

  using Body = std::function<Values(const Value&, const Values&)>;

  Values each_row(const Values& state, const Body& body) const {
    return steps(integer(0), integer(in_.query.size(2)), state, body);
  }
  Values each_visible_column(const Value& row, const Values& state, const Body& body) const {
    const Value top = first_row(row);
    const Value keys = in_.key_count ? in_.key_count : integer(in_.key.size(2));
    return steps(maximum(top - integer(in_.behind), 0),
                 minimum(top + integer(kTile + in_.ahead), keys), state, body);
  }

 private:
  static Values steps(const Value& first, const Value& end, const Values& state, const Body& body) {
    return for_loop((end - first + integer(kTile - 1)) / integer(kTile), state,
                    [&](const Value& turn, const Values& now) {
                      return body(first + turn * integer(kTile), now);
                    });
  }

  const Attention& in_;
};

// Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018).
Values tiled_forward(const Attention& in) {
  const Tiling tiling(in);
  const DType dtype = wide(in.query.dtype());
  const int64_t batch = in.query.size(0), heads = in.query.size(1), length = in.query.size(2);
  const int64_t depth = in.value.size(3);
  const Values nothing{broadcast_to(lowest(dtype), {batch, heads, kTile}),
                       zeros({batch, heads, kTile}, dtype),
                       zeros({batch, heads, kTile, depth}, dtype)};
  const Values results = tiling.each_row(
      {zeros({batch, heads, length, depth}, dtype), zeros({batch, heads, length}, dtype)},
      [&](const Value& row, const Values& done) -> Values {
        const Values sums = tiling.each_visible_column(
            row, nothing, [&](const Value& column, const Values& so_far) -> Values {
              const Tile tile = tiling.at(row, column);
              Value scores = tile.scores();
              scores = where(tile.columns(scores) >= column, scores, lowest(dtype));
              const Value peak = maximum(so_far[0], amax(scores, {3}));
              const Value weights = exp(scores - per_row(finite_peak(peak), scores));
              const Value decay = exp(so_far[0] - finite_peak(peak));
              return {peak, so_far[1] * decay + sum(weights, {3}),
                      so_far[2] * per_row(decay, so_far[2]) + tile.mix(weights)};
            });
        const Value total = nonzero_total(sums[1]), top = tiling.first_row(row);
        return {with_part(done[0], sums[2] / per_row(total, sums[2]), top),
                with_part(done[1], finite_peak(sums[0]) + log(total), top)};
      });
  return {convert(results[0], in.query.dtype()), results[1]};
}

Values tiled_backward(const Attention& in) {
  const Tiling tiling(in);
  const auto nothing = [](const Value& x) { return zeros(x.shape(), wide(x.dtype())); };
  Values gradients = tiling.each_row(
      {nothing(in.query), nothing(in.key), nothing(in.value)},
      [&](const Value& row, const Values& done) {
        return tiling.each_visible_column(
            row, done, [&](const Value& column, const Values& so_far) -> Values {
              const Tile tile = tiling.at(row, column);
              const Value scores = tile.scores();
              const Value unseen = (tile.rows(scores) >= row) & (tile.columns(scores) >= column);
              const Values shares = tile.gradients(where(unseen, scores, lowest(scores.dtype())));
              const Value left = tiling.first_column(column);
              return {plus_part(so_far[0], shares[0], tiling.first_row(row)),
                      plus_part(so_far[1], shares[1], left), plus_part(so_far[2], shares[2], left)};
            });
      });
  for (Value& gradient : gradients) gradient = convert(gradient, in.query.dtype());
  return gradients;
}

}  // namespace

Value dense_attention(const Node& node, const Values& operands) {
  const Attention in = Attention::of(node, operands);
  const Tile tile(in, integer(0), integer(0));
  const Value scores = tile.scores();
  if (in.output_grad) {
    Values gradients = tile.gradients(scores);
    for (Value& gradient : gradients) gradient = convert(gradient, in.query.dtype());
    return tuple(gradients);
  }
  const Value peak = finite_peak(amax(scores, {3}));
  const Value weights = exp(scores - per_row(peak, scores));
  const Value total = nonzero_total(sum(weights, {3}));
  const Value mixed = tile.mix(weights);
  return tuple({convert(mixed / per_row(total, mixed), in.query.dtype()), peak + log(total)});
}

bool is_long(const Attention& attention) {
  return std::min(attention.query.size(2), attention.key.size(2)) > kTile;
}

Values tiled_attention(const Attention& attention) {
  return attention.output_grad ? tiled_backward(attention) : tiled_forward(attention);
}

}  // namespace tpu::lower
