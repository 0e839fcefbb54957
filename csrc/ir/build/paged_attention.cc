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
  const Dims halves{2, slots.numel()};
  const Value slot = broadcast_to(convert(slots, DType::S32), halves);
  const Value size = integer_constant(pages.size(2), DType::S32);
  const auto flat = [&](const Value& x) {
    return convert(reshape(x, {1, slots.numel(), pages.size(3)}), pages.dtype());
  };
  return scatter(Op::Select, pages, {0, 1, 2},
                 {where(slot < 0, -1, slot / size), iota(halves, 0, DType::S32), slot % size},
                 concat({flat(key), flat(value)}, 0));
}

}  // namespace tpu::ir
