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
    const Value own = in_.positions ? broadcast(in_.positions, x.shape(), {0, 2}) : rows(x);
    if (in_.ahead != Attention::kUnlimited) keep(columns(x) <= own + integer(in_.ahead));
    if (in_.behind != Attention::kUnlimited) keep(own <= columns(x) + integer(in_.behind));
    if (in_.query_segments) {
      keep(broadcast(in_.query_segments, x.shape(), {0, 2}) ==
           broadcast(in_.key_segments, x.shape(), {0, 3}));
    }
    return x;
  }

  Value mix(const Value& weights) const {
    return times_keys(dropped(weights, dropout_factors(weights)), in_.value);
  }

  // This tile's share of the gradients of the query, the key, the value and perhaps the bias.
  Values gradients(const Value& scores) const {
    const Value weights = exp(scores - per_row(in_.log_sum_exp, scores));
    const Value factors = dropout_factors(weights);
    const Value weights_grad =
        dropped(times_keys(in_.output_grad, swap_last_axes(in_.value)), factors);
    const Value expected = sum(widen(in_.output_grad) * widen(in_.output), {3});
    const Value bias_grad = weights * (weights_grad - per_row(expected, scores));
    const Value scores_grad = bias_grad * in_.scale;
    const auto over_rows = [&](const Value& a, const Value& b) {
      return matmul(swap_last_axes(grouped(a)), grouped(b), in_.precision);
    };
    Values shares{times_keys(scores_grad, in_.key), over_rows(scores_grad, in_.query),
                  over_rows(dropped(weights, factors), in_.output_grad)};
    if (in_.has_bias_grad) {
      Dims repeated;
      for (int64_t axis = 0; axis < 4; ++axis) {
        if (in_.bias.size(axis) != scores.size(axis)) repeated.push_back(axis);
      }
      shares.push_back(reshape(sum(bias_grad, repeated), in_.bias.shape()));
    }
    return shares;
  }

 private:
  static Value dropped(const Value& x, const Value& factors) { return factors ? x * factors : x; }

  // The bits are those that torch/ops/draw.h gives to each position, and so are those of dropout.
  Value dropout_factors(const Value& weights) const {
    const auto& [key_low, key_high, keep, factor, heads, all_rows, all_columns] = in_.dropout;
    if (!keep) return {};
    const DType dtype = heads.dtype();
    const Value plane = iota(weights.shape(), 0, dtype) * heads + iota(weights.shape(), 1, dtype);
    const Value position = (plane * all_rows + convert(rows(weights), dtype)) * all_columns +
                           convert(columns(weights), dtype);
    const Value stream =
        dtype == DType::U64 ? convert(position >> 32, DType::U32) : constant(0, DType::U32);
    const Value bits = threefry(key_low, key_high, convert(position, DType::U32), stream);
    return convert(convert(bits >> 8, DType::F32) * 0x1p-24 < keep, factor.dtype()) * factor;
  }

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
    part.positions = part_of(in_.positions, 1, top);
    part.query_segments = part_of(in_.query_segments, 1, top);
    part.key_segments = part_of(in_.key_segments, 1, left);
    if (const Value& bias = in_.bias) {
      part.bias = window_of(bias, place_in_bias(row, column),
                            {bias.size(0), bias.size(1), std::min(bias.size(2), kTile),
                             std::min(bias.size(3), kTile)});
    }
    return {std::move(part), top, left};
  }

  Values place_in_bias(const Value& row, const Value& column) const {
    return {integer(0), integer(0), in_.bias.size(2) > 1 ? first_row(row) : integer(0),
            in_.bias.size(3) > 1 ? first_column(column) : integer(0)};
  }

  using Body = std::function<Values(const Value&, const Values&)>;

  Values each_row(const Values& state, const Body& body) const {
    return steps(integer(0), integer(in_.query.size(2)), state, body);
  }
  Values each_visible_column(const Value& row, const Values& state, const Body& body) const {
    const Value top = first_row(row);
    const Value own = part_of(in_.positions, 1, top);
    Value first = maximum((own ? amin(own) : top) - integer(in_.behind), 0);
    Value end = minimum((own ? amax(own) + 1 : top + integer(kTile)) + integer(in_.ahead),
                        in_.key_count ? in_.key_count : integer(in_.key.size(2)));
    if (const Value& theirs = in_.key_segments) {
      const Value ours = part_of(in_.query_segments, 1, top);
      const Value is_near = (theirs >= unreduce(amin(ours, {1}), theirs, {1})) &
                            (theirs <= unreduce(amax(ours, {1}), theirs, {1}));
      const Value column = iota(theirs.shape(), 1, DType::S32);
      first = maximum(first, amin(where(is_near, column, end)));
      end = minimum(end, amax(where(is_near, column + 1, 0)));
    }
    return steps(first, end, state, body);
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

Values in_own_dtypes(Values gradients, const Attention& in) {
  for (int64_t i = 0; i < gradients.size(); ++i)
    gradients[i] = convert(gradients[i], (i < 3 ? in.query : in.bias).dtype());
  return gradients;
}

Values tiled_backward(const Attention& in) {
  const Tiling tiling(in);
  const auto nothing = [&](const Value& x) { return zeros(x.shape(), wide(in.query.dtype())); };
  Values start{nothing(in.query), nothing(in.key), nothing(in.value)};
  if (in.has_bias_grad) start.push_back(nothing(in.bias));
  const Values gradients = tiling.each_row(start, [&](const Value& row, const Values& done) {
    return tiling.each_visible_column(row, done, [&](const Value& column, const Values& so_far) {
      const Tile tile = tiling.at(row, column);
      const Value scores = tile.scores();
      const Value unseen = (tile.rows(scores) >= row) & (tile.columns(scores) >= column);
      Values sums = tile.gradients(where(unseen, scores, lowest(scores.dtype())));
      for (int64_t i = 0; i < sums.size(); ++i) {
        const Value along = i == 0 ? tiling.first_row(row) : tiling.first_column(column);
        const Values place =
            i < 3 ? place_along(sums[i], 2, along) : tiling.place_in_bias(row, column);
        const Value before = dynamic_slice(so_far[i], place, sums[i].shape());
        sums[i] = dynamic_update(so_far[i], before + sums[i], place);
      }
      return sums;
    });
  });
  return in_own_dtypes(gradients, in);
}

}  // namespace

Value dense_attention(const Node& node, const Values& operands) {
  const Attention in = Attention::of(node, operands);
  const Tile tile(in, integer(0), integer(0));
  const Value scores = tile.scores();
  if (in.output_grad) return tuple(in_own_dtypes(tile.gradients(scores), in));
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
