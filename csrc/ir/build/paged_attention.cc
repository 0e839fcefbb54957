#include "ir/build/paged_attention.h"

#include "ir/build/math.h"

namespace tpu::ir {

Value PagedAttention::build() const {
  for (const Value& x : {query, pages}) require_kind(x.dtype(), info(Op::PagedAttention).accepts);
  TPU_REQUIRE(query.rank() == 3 && pages.rank() == 4 && pages.size(1) == 2 && pages.numel() > 0 &&
                  query.size(2) > 0 && pages.size(3) % query.size(2) == 0 &&
                  query.size(1) % key_heads() == 0,
              "paged attention cannot combine query ", query.shape(), " and pages ", pages.shape());
  TPU_REQUIRE(
      table.rank() == 2 && ends.shape() == Dims{table.size(0)} && lengths.shape() == ends.shape(),
      "expected an end and a length for each row of a table of ", table.shape(), ", but got ",
      ends.shape(), " and ", lengths.shape());
  TPU_REQUIRE(!sinks || sinks.shape() == Dims{query.size(1)}, "expected a sink for each of ",
              query.size(1), " heads, but got ", sinks.shape());
  if (query.numel() == 0 || table.numel() == 0) return zeros(query.shape(), query.dtype());
  Values operands{query, pages};
  for (const Value& x : {table, ends, lengths}) operands.push_back(convert(x, DType::S32));
  for (const Value& x : {scale, soft_cap, sinks}) {
    if (x) operands.push_back(convert(x, wide(query.dtype())));
  }
  return make(Op::PagedAttention, query.dtype(), query.shape(), std::move(operands),
              attr::PagedAttention{.window = window,
                                   .precision = precision,
                                   .has_soft_cap = static_cast<bool>(soft_cap),
                                   .has_sinks = static_cast<bool>(sinks)});
}

PagedAttention PagedAttention::of(const Node& node, const Values& operands) {
  const auto& [window, precision, has_soft_cap, has_sinks] = node.as<attr::PagedAttention>();
  return {.query = operands[0],
          .pages = operands[1],
          .table = operands[2],
          .ends = operands[3],
          .lengths = operands[4],
          .scale = operands[5],
          .soft_cap = has_soft_cap ? operands[6] : Value(),
          .sinks = has_sinks ? operands.back() : Value(),
          .window = window,
          .precision = precision};
}

Value write_pages(const Value& pages, const Value& key, const Value& value, const Value& slots) {
  const int64_t tokens = pages.size(2), features = pages.size(3), rows = slots.numel();
  const DType dtype = index_dtype(pages.numel() / features);
  const Value slot = convert(slots, dtype), size = integer_constant(tokens, dtype);
  const Value row = where(slot < 0, -1, slot / size * size + slot);
  const auto flat = [&](const Value& x) {
    return convert(reshape(x, {rows, features}), pages.dtype());
  };
  return reshape(scatter(Op::Select, reshape(pages, {pages.numel() / features, features}), {0},
                         {concat({row, where(row < 0, -1, row + size)}, 0)},
                         concat({flat(key), flat(value)}, 0)),
                 pages.shape());
}

}  // namespace tpu::ir
