#include "target/expand.h"

#include <cmath>

#include "ir/math.h"

namespace tpu::target {

using namespace ir;

// Each result is expanded by itself; the printer merges what they have in common.
Value expand_attention(const Node& node, const Values& operands) {
  using Result = Attention::Result;
  Attention in = Attention::of(node, operands);
  const auto is_key = [&](const Value& x, int64_t axis) {
    return iota(x.shape(), axis, DType::S32) < in.key_count;
  };
  if (in.key_count) {
    in.key = where(is_key(in.key, 2), in.key, 0);
    in.value = where(is_key(in.value, 2), in.value, 0);
  }
  const DType dtype = in.query.dtype();
  const int64_t batch = in.query.size(0), heads = in.query.size(1), length = in.query.size(2);
  const int64_t key_heads = in.key.size(1);

  // The queries that share a key head are the rows of one product.
  const auto grouped = [&](const Value& x) {
    return reshape(convert(x, dtype), {batch, key_heads, heads / key_heads * length, x.size(3)});
  };
  const auto ungrouped = [&](const Value& x) {
    return reshape(x, {batch, heads, length, x.size(3)});
  };
  const auto times = [&](const Value& a, const Value& b) { return matmul(a, b, in.precision); };
  const auto per_row = [](const Value& row, const Value& x) { return unreduce(row, x, {3}); };

  Value scores = ungrouped(times(grouped(in.query), swap_last_axes(in.key))) * in.scale;
  if (in.bias) scores = scores + convert(in.bias, scores.dtype());
  if (in.key_count) scores = where(is_key(scores, 3), scores, lowest(scores.dtype()));
  if (in.causal) {
    const Value visible =
        iota(scores.shape(), 3, DType::S32) <= iota(scores.shape(), 2, DType::S32);
    scores = where(visible, scores, lowest(scores.dtype()));
  }

  const Result result = Attention::result_of(node);
  if (result == Result::Output || result == Result::LogSumExp) {
    // A row that may attend to nothing gives zeros, not NaN.
    Value peak = amax(scores, {3});
    peak = where(peak == lowest(peak.dtype()), 0, peak);
    const Value weights = exp(scores - per_row(peak, scores));
    Value total = sum(weights, {3});
    total = where(total == 0, 1, total);
    if (result == Result::LogSumExp) return peak + log(total);
    const Value mixed = ungrouped(times(grouped(weights), in.value));
    return convert(mixed / per_row(total, mixed), dtype);
  }

  const Value weights = exp(scores - per_row(in.log_sum_exp, scores));
  const Value output_grad = grouped(in.output_grad);
  if (result == Result::ValueGrad) {
    return convert(times(swap_last_axes(grouped(weights)), output_grad), dtype);
  }
  const Value weights_grad = ungrouped(times(output_grad, swap_last_axes(in.value)));
  const Value expected = sum(widen(in.output_grad) * widen(in.output), {3});
  const Value scores_grad =
      grouped(weights * (weights_grad - per_row(expected, scores)) * in.scale);
  if (result == Result::QueryGrad) return convert(ungrouped(times(scores_grad, in.key)), dtype);
  return convert(times(swap_last_axes(scores_grad), grouped(in.query)), dtype);
}

// Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
Value expand_threefry(const Values& operands) {
  constexpr std::array kRotations = {13, 15, 26, 6, 17, 29, 16, 24};
  constexpr uint32_t kParity = 0x1bd11bda;
  const std::array key = {operands[0], operands[1], operands[0] ^ operands[1] ^ kParity};
  Value x = operands[2] + key[0];
  Value y = operands[3] + key[1];
  for (int round = 0; round < 20; ++round) {
    const int rotation = kRotations[round % 8];
    x = x + y;
    y = (y << rotation | y >> (32 - rotation)) ^ x;
    if (round % 4 == 3) {
      const int injection = round / 4 + 1;
      x = x + key[injection % 3];
      y = y + (key[(injection + 1) % 3] + injection);
    }
  }
  return x ^ y;
}

Value expand_update(const Node& node, const Values& operands) {
  const DType dtype = index_dtype(std::ranges::max(node.shape));
  Values start;
  for (const int64_t offset : node.attributes) start.push_back(integer_constant(offset, dtype));
  return dynamic_update(operands[0], operands[1], start);
}

Value expand_single_scatter(const Node& node, const Values& operands) {
  const Value& index = operands[2];
  if (node.combiner() != Op::Select || operands.size() != 3 || index.numel() != 1) return {};
  const int64_t axis = node.attributes[1];
  Dims shape = node.shape;
  shape[axis] = 1;
  Values start(shape.size(), constant(0, index.dtype()));
  start[axis] = reshape(index, {});
  const Value inside =
      (start[axis] >= 0) & (start[axis] < integer_constant(node.shape[axis], index.dtype()));
  const Value part =
      where(inside, reshape(operands[1], shape), dynamic_slice(operands[0], start, shape));
  return dynamic_update(operands[0], part, start);
}

// They lie in the k blocks whose own first elements come first, so only those blocks are sorted.
Value expand_top_k(const Node& node, const Values& operands) {
  constexpr int64_t kLeastRatio = 64;
  const Value& sorted = operands[0];
  if (sorted->op != Op::Sort) return {};
  const int64_t axis = sorted->attributes[0], size = sorted.size(axis), k = node.shape[axis];
  if (k == 0 || size < k * kLeastRatio || node.attributes[axis] != 0 ||
      product(node.shape) / k != sorted.numel() / size) {
    return {};
  }
  const bool descending = sorted->attributes[1] != 0,
             is_float = is(sorted->operands[0].dtype(), kFloat);
  const int64_t rows = sorted.numel() / size,
                length =
                    std::llround(std::sqrt(static_cast<double>(size) / static_cast<double>(k)));
  const int64_t count = (size + length - 1) / length;
  const auto in_blocks = [&](const Value& x, const Value& fill) {
    const Value flat = reshape(move_axis(x, axis, x.rank() - 1), {rows, size});
    return reshape(extend(flat, 1, 0, count * length - size, fill), {rows, count, length});
  };
  const auto take = [](const Value& x, const Value& index) {
    return gather(x, {0, 1}, {iota(index.shape(), 0, index.dtype()), index});
  };
  const auto leaders = [&](const Value& x) {
    return narrow(sort(x, 1, descending).indices, 1, 0, k);
  };

  // NaN sorts above everything.
  const DType dtype = sorted->operands[0].dtype();
  const Value top = is_float ? constant(NAN, dtype) : highest(dtype);
  const Value keys = in_blocks(sorted->operands[0], descending ? lowest(dtype) : top);
  const Value firsts = descending ? amax(keys, {2})
                                  : where(amin(isnan(keys), {2}), top,
                                          amin(where(isnan(keys), highest(dtype), keys), {2}));
  const Value blocks = sort(leaders(firsts), 1, false).values;
  const auto chosen = [&](const Value& x) { return reshape(take(x, blocks), {rows, k * length}); };
  const Value wanted =
      sorted->attributes[2] == 0 ? keys : in_blocks(sorted->operands[1], constant(0, node.dtype));
  Dims shape = remove_axes(node.shape, {axis});
  shape.push_back(k);
  return move_axis(reshape(take(chosen(wanted), leaders(chosen(keys))), shape), shape.size() - 1,
                   axis);
}

Value expand_scan(Op combiner, const Value& x, int64_t axis) {
  const int64_t size = x.size(axis);
  if (size <= 1) return x;
  const Value nothing = identity_of(combiner, x.dtype());
  const Value whole = extend(x, axis, 0, size % 2, nothing);
  Dims shape = whole.shape();
  shape[axis] /= 2;
  shape.insert(axis + 1, 2);
  const Value pairs = reshape(whole, shape), first = narrow(pairs, axis + 1, 0, 1);
  const Value sums = combine(combiner, first, narrow(pairs, axis + 1, 1, 1));
  const Value totals = unsqueeze(
      expand_scan(combiner, reshape(sums, remove_axes(shape, {axis + 1})), axis), axis + 1);
  const Value between = combine(combiner, extend(totals, axis, 1, -1, nothing), first);
  return narrow(reshape(concat({between, totals}, axis + 1), whole.shape()), axis, 0, size);
}

Value expand_matmul(const Node& node, const Values& operands) {
  const Value a = node.attributes[0] != 0 ? swap_last_axes(operands[0]) : operands[0];
  const Value b = node.attributes[1] != 0 ? swap_last_axes(operands[1]) : operands[1];
  return sum(unsqueeze(a, a.rank()) * unsqueeze(b, b.rank() - 2), {a.rank() - 1});
}

}  // namespace tpu::target
