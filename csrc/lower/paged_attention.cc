#include "lower/paged_attention.h"

#include "ir/build/math.h"

namespace tpu::lower {
namespace {

using namespace ir;

constexpr int64_t kTileRows = 32, kTileKeys = 128;

Value integer(int64_t value) { return integer_constant(value, DType::S32); }

// `queries` are [rows, heads, depth], and are the tokens of `request` from `first` on. Of their
// results, those from the positions `low` to `high` count.
Value attend(const PagedAttention& in, const Value& queries, const Value& request,
             const Value& first, const Value& low, const Value& high) {
  const int64_t rows = queries.size(0), depth = queries.size(2), heads = in.key_heads();
  const int64_t group = queries.size(1) / heads, page = in.pages.size(2);
  const int64_t pages = std::clamp<int64_t>(kTileKeys / page, 1, in.table.size(1));
  const int64_t keys = pages * page;
  const DType dtype = wide(queries.dtype());
  const Dims each_query{heads, rows * group};
  const Value grouped =
      reshape(transpose(reshape(queries, {rows, heads, group, depth}), {1, 0, 2, 3}),
              {heads, rows * group, depth});
  const Value oldest = maximum(low - integer(in.window - 1), 0);
  const Value first_tile = oldest / integer(keys);

  const auto turn = [&](const Value& number, const Values& so_far) -> Values {
    const Value tile = first_tile + number;
    const Value columns = iota({pages}, 0, DType::S32) + tile * integer(pages);
    const Value held = gather(
        in.pages, {0}, {gather(in.table, {0, 1}, {broadcast_to(request, {pages}), columns})});
    const auto half = [&](int64_t which) {
      const Value x = reshape(narrow(held, 1, which, 1), {keys, heads, depth});
      return transpose(convert(x, queries.dtype()), {1, 0, 2});
    };
    Value scores = matmul(grouped, swap_last_axes(half(0)), in.precision) * in.scale;
    if (in.soft_cap) scores = in.soft_cap * tanh(scores / in.soft_cap);
    const Value query_at = iota(scores.shape(), 1, DType::S32) / integer(group) + first;
    const Value key_at = iota(scores.shape(), 2, DType::S32) + tile * integer(keys);
    scores = where((key_at <= query_at) & (query_at - key_at < integer(in.window)), scores,
                   lowest(dtype));
    // What another request has left in a page may be NaN.
    const Value value_at = iota({heads, keys, depth}, 1, DType::S32) + tile * integer(keys);
    const Value values = where((value_at >= oldest) & (value_at < high), half(1), 0);

    const Value peak = maximum(so_far[0], amax(scores, {2}));
    const Value finite = where(peak == lowest(dtype), 0, peak);
    const Value weights = exp(scores - unreduce(finite, scores, {2}));
    const Value decay = exp(so_far[0] - finite);
    return {peak, so_far[1] * decay + sum(weights, {2}),
            so_far[2] * unreduce(decay, so_far[2], {2}) +
                matmul(convert(weights, values.dtype()), values, in.precision)};
  };
  const Value peak =
      in.sinks ? reshape(broadcast(reshape(in.sinks, {heads, group}), {heads, rows, group}, {0, 2}),
                         each_query)
               : broadcast_to(lowest(dtype), each_query);
  const Values sums = for_loop((high + integer(keys - 1)) / integer(keys) - first_tile,
                               {peak, broadcast_to(constant(in.sinks ? 1 : 0, dtype), each_query),
                                zeros(grouped.shape(), dtype)},
                               turn);
  const Value mixed = sums[2] / unreduce(where(sums[1] == 0, 1, sums[1]), sums[2], {2});
  return reshape(transpose(reshape(mixed, {heads, rows, group, depth}), {1, 0, 2, 3}),
                 queries.shape());
}

}  // namespace

// Each turn takes a tile of rows from one request.
Value expand_paged_attention(const Node& node, const Values& operands) {
  const PagedAttention in = PagedAttention::of(node, operands);
  const int64_t rows = in.query.size(0);
  Dims tile = node.shape;
  tile[0] = std::min(rows, kTileRows);
  const Value ends = scan(Op::Max, clamp(in.ends, integer(0), integer(rows)), 0);
  const Value lengths = clamp(in.lengths, integer(0), integer(in.table.size(1) * in.pages.size(2)));
  const Value total = amax(ends);

  const auto turn = [&](const Values& state) -> Values {
    const Value& row = state[0];
    const Value request = sum(convert(ends <= row, DType::S32));
    const Value end = gather(ends, {0}, {request}), stop = minimum(end, row + integer(tile[0]));
    // From a row to the position of its token.
    const Value shift = gather(lengths, {0}, {request}) - end;
    const Values place{minimum(row, integer(rows - tile[0])), integer(0), integer(0)};
    const Value part = attend(in, dynamic_slice(in.query, place, tile), request, place[0] + shift,
                              row + shift, stop + shift);
    const Value at = iota(tile, 0, DType::S32) + place[0];
    const Value merged =
        where((at >= row) & (at < stop), part, dynamic_slice(state[1], place, tile));
    return {stop, dynamic_update(state[1], merged, place)};
  };
  const Values last = while_loop(
      {integer(0), zeros(node.shape, wide(node.dtype))},
      [&](const Values& state) { return state[0] < total; }, turn);
  return convert(last[1], node.dtype);
}

}  // namespace tpu::lower
