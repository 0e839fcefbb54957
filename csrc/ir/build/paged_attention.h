#pragma once

#include "ir/node.h"

namespace tpu::ir {

// Causal attention for a ragged batch of requests, whose keys and values lie in pages.
//
// The queries of request r are the rows from ends[r - 1] to ends[r], and are the last of its
// lengths[r] tokens. Rows that belong to no request give zeros. Any numbers are safe: an end below
// an earlier one counts as that one, and ends, lengths and pages are clamped to what there is.
struct PagedAttention {
  // [rows, heads, depth].
  Value query;
  // [pages, 2, tokens of a page, key heads * depth]: the keys, and then the values.
  Value pages;
  // [requests, pages of each], and two of [requests].
  Value table, ends, lengths;
  Value scale;
  // Scores become soft_cap * tanh(score / soft_cap); optional.
  Value soft_cap;
  // For each head one more score, of a key whose value is zero; optional.
  Value sinks;
  // A query sees this many keys, its own among them.
  static constexpr int64_t kUnlimited = 1 << 30;
  int64_t window = kUnlimited;
  Precision precision = Precision::Highest;

  int64_t key_heads() const { return pages.size(3) / query.size(2); }

  // The result has the type of the query.
  Value build() const;
  static PagedAttention of(const Node& node, const Values& operands);
};

// Gives `pages` with a key and a value, of [rows, key heads, depth], at each of `slots`. A slot
// counts tokens from the first page on. One that is negative is not written.
Value write_pages(const Value& pages, const Value& key, const Value& value, const Value& slots);

}  // namespace tpu::ir
