#include "lower/expand.h"

#include <bit>
#include <cmath>

#include "ir/build/builder.h"
#include "ir/build/math.h"
#include "ir/build/packed_matmul.h"
#include "ir/results.h"

namespace tpu::lower {

using namespace ir;

namespace {

Value scan_by_halving(Op combiner, const Value& x, int64_t axis) {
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
      scan_by_halving(combiner, reshape(sums, remove_axes(shape, {axis + 1})), axis), axis + 1);
  const Value between = combine(combiner, extend(totals, axis, 1, -1, nothing), first);
  return narrow(reshape(concat({between, totals}, axis + 1), whole.shape()), axis, 0, size);
}

Values place_at(const Value& x, const Value& first) {
  Values place(x.rank(), constant(0, DType::S32));
  place[0] = first;
  return place;
}

Value rows_at(const Value& x, const Value& first, int64_t count) {
  Dims shape = x.shape();
  shape[0] = count;
  return dynamic_slice(x, place_at(x, first), shape);
}

Value member(const Value& x, const Value& index) { return squeeze(rows_at(x, index, 1), 0); }

Value add_at(const Value& x, const Value& first, const Value& part) {
  return dynamic_update(x, rows_at(x, first, part.size(0)) + part, place_at(x, first));
}

// `size` rows from `start` on, of which those from `first` to `stop` belong to `group`.
struct RaggedTile {
  int64_t size;
  Value start, first, stop, group;

  Value mask(const Value& part) const {
    const Value at = iota(part.shape(), 0, DType::S32) + start;
    return where((at >= first) & (at < stop), part, 0);
  }
  Value of(const Value& x) const { return mask(rows_at(x, start, size)); }
};

// Each turn takes a tile of rows from one group, so empty groups cost nothing.
Value each_tile(int64_t rows, const Value& sizes, const Value& initial,
                const std::function<Value(const RaggedTile&, const Value&)>& body) {
  const auto typical = std::bit_ceil(static_cast<uint64_t>(rows / sizes.size(0)));
  const int64_t size = std::min(std::clamp<int64_t>(static_cast<int64_t>(typical), 8, 256), rows);
  const Value ends =
      minimum(scan(Op::Add, maximum(sizes, 0), 0), integer_constant(rows, DType::S32));
  const Value total = amax(ends);
  const auto turn = [&](const Values& state) -> Values {
    const Value& row = state[0];
    const Value group = sum(convert(ends <= row, DType::S32));
    const Value stop =
        minimum(gather(ends, {0}, {group}), row + integer_constant(size, DType::S32));
    const Value start = minimum(row, integer_constant(rows - size, DType::S32));
    return {stop, body({size, start, row, stop, group}, state[1])};
  };
  return while_loop(
      {constant(0, DType::S32), initial}, [&](const Values& state) { return state[0] < total; },
      turn)[1];
}

// The two codes of a byte meet the even and the odd columns of `x`, so no weights are interleaved.
// A scale for a whole row waits until after the product, whose operands are then exact.
Value times_packed(const Value& x, const PackedWeights& w, Precision precision) {
  const bool scales_later = w.scales.size(1) == 1 && !w.offsets && w.code_book.empty() &&
                            (w.block_rows == 1 || w.scales.size(0) == 1);
  const Value columns = reshape(x, {x.size(0), w.codes.size(1), w.codes_per_byte()});
  Value total;
  for (int64_t place = 0; place < w.codes_per_byte(); ++place) {
    const Value right = scales_later ? w.numbers(place, x.dtype()) : w.weights(place, x.dtype());
    const Value part =
        matmul(squeeze(narrow(columns, 2, place, 1), 2), swap_last_axes(right), precision);
    total = total ? total + part : part;
  }
  return scales_later ? total * convert(flatten(w.scales), total.dtype()) : total;
}

}  // namespace

// Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
Value expand_threefry(const Node& /*node*/, const Values& operands) {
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

Value expand_call(const Node& node, const Values& operands) {
  const auto& [function, wanted, own_shapes, stands_alone] = node.as<attr::Call>();
  if (own_shapes.empty()) return {};
  auto own = own_shapes.begin();
  Values arguments;
  for (const Value& x : operands) arguments.push_back(resize(x, *own++));
  std::vector<Type> types = wanted;
  for (Type& type : types) type.shape = *own++;
  Values results = call(function, arguments, types);
  for (int64_t i = 0; i < results.size(); ++i) results[i] = resize(results[i], wanted[i].shape);
  return tuple(std::move(results));
}

Value expand_update(const Node& node, const Values& operands) {
  const DType dtype = index_dtype(std::ranges::max(node.shape));
  Values start;
  for (const int64_t offset : node.as<attr::Offsets>().start)
    start.push_back(integer_constant(offset, dtype));
  return dynamic_update(operands[0], operands[1], start);
}

Value expand_single_scatter(const Node& node, const Values& operands) {
  const Value& index = operands[2];
  const auto& [combiner, axes] = node.as<attr::Scatter>();
  if (combiner != Op::Select || operands.size() != 3 || index.numel() != 1) return {};
  const int64_t axis = axes[0];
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
  if (sorted->op != Op::Result || sorted->operands[0]->op != Op::Sort) return {};
  const Values& unsorted = sorted->operands[0]->operands;
  const auto& order = sorted->operands[0]->as<attr::Sort>();
  const int64_t axis = order.axis, size = sorted.size(axis), k = node.shape[axis];
  if (k == 0 || size < k * kLeastRatio || node.as<attr::Offsets>().start[axis] != 0 ||
      product(node.shape) / k != sorted.numel() / size) {
    return {};
  }
  const bool descending = order.descending;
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
  const DType dtype = unsorted[0].dtype();
  const Value last = sorts_last(dtype, descending), keys = in_blocks(unsorted[0], last);
  const Value firsts = descending ? amax(keys, {2})
                                  : where(amin(isnan(keys), {2}), last,
                                          amin(where(isnan(keys), highest(dtype), keys), {2}));
  const Value blocks = sort(leaders(firsts), 1, false).values;
  const auto chosen = [&](const Value& x) { return reshape(take(x, blocks), {rows, k * length}); };
  const Value wanted = sorted->as<attr::Result>().index == 0
                           ? keys
                           : in_blocks(unsorted[1], constant(0, node.dtype));
  Dims shape = remove_axes(node.shape, {axis});
  shape.push_back(k);
  return move_axis(reshape(take(chosen(wanted), leaders(chosen(keys))), shape), shape.size() - 1,
                   axis);
}

Value expand_log_scan(const Node& node, const Values& operands) {
  const auto& [combiner, axis] = node.as<attr::Scan>();
  return combiner == Op::LogAddExp ? scan_by_halving(combiner, operands[0], axis) : Value();
}

Value expand_long_matmul(const Node& node, const Values& operands) {
  if (!is(node.dtype, kInteger) || width(node.dtype) != 8) return {};
  const auto& product = node.as<attr::Matmul>();
  const Value a = product.transposed_a ? swap_last_axes(operands[0]) : operands[0];
  const Value b = product.transposed_b ? swap_last_axes(operands[1]) : operands[1];
  return sum(unsqueeze(a, a.rank()) * unsqueeze(b, b.rank() - 2), {a.rank() - 1});
}

Value expand_ragged_matmul(const Node& node, const Values& operands) {
  const Value &a = operands[0], &b = operands[1];
  const auto& product = node.as<attr::Matmul>();
  const auto add_tile = [&](const RaggedTile& tile, const Value& result) {
    if (b.rank() == 2) {
      const Value part = matmul(swap_last_axes(tile.of(a)), tile.of(b), product.precision);
      return add_at(result, tile.group, unsqueeze(part, 0));
    }
    const Value matrix = member(b, tile.group);
    const Value part = matmul(tile.of(a), product.transposed_b ? swap_last_axes(matrix) : matrix,
                              product.precision);
    return add_at(result, tile.start, tile.mask(part));
  };
  return convert(each_tile(a.size(0), operands[2], zeros(node.shape, wide(node.dtype)), add_tile),
                 node.dtype);
}

Value expand_packed_matmul(const Node& node, const Values& operands) {
  const PackedMatmul in = PackedMatmul::of(node, operands);
  if (!in.sizes) return times_packed(in.x, in.weights, in.precision);
  const auto add_tile = [&](const RaggedTile& tile, const Value& result) {
    PackedWeights expert = in.weights;
    for (Value* x : {&expert.codes, &expert.scales, &expert.offsets}) {
      if (*x) *x = member(*x, tile.group);
    }
    return add_at(result, tile.start, tile.mask(times_packed(tile.of(in.x), expert, in.precision)));
  };
  return each_tile(in.x.size(0), in.sizes, zeros(node.shape, node.dtype), add_tile);
}

Value expand_reduction_across_ranks(const Node& node, const Values& operands) {
  Collective collective = node.as<Collective>();
  const bool is_plain = collective.combiner == Op::Add || collective.combiner == Op::Max ||
                        collective.combiner == Op::Min;
  if (!collective.reduces() || (is_plain && width(node.dtype) <= 4)) return {};
  collective.kind = collective.kind == Collective::Kind::AllReduce ? Collective::Kind::AllGather
                                                                   : Collective::Kind::AllToAll;
  Dims shape = node.shape;
  shape.insert(0, collective.size);
  const Value parts = reshape(exchange(collective, operands[0]), shape);
  if (collective.combiner != Op::And && collective.combiner != Op::Or)
    return reduce(collective.combiner, parts, {0});
  Value result = narrow(parts, 0, 0, 1);
  for (int64_t rank = 1; rank < collective.size; ++rank)
    result = binary(collective.combiner, result, narrow(parts, 0, rank, 1));
  return reshape(result, node.shape);
}

}  // namespace tpu::lower
