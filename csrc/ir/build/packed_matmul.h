#pragma once

#include "ir/node.h"

namespace tpu::ir {

// A matrix of [outputs, depth], or one for each expert, kept as codes of 4 or 8 bits. A weight is
// the number of its code times a scale, plus an offset.
struct PackedWeights {
  // Signed integers and float8 stand for themselves; unsigned ones count from -8 or -128. With 4
  // bits a byte holds two, the first in its low bits unless `high_first`.
  Value codes;
  // One for each `block_rows` outputs and each `group` of the depth. Offsets are optional.
  Value scales, offsets;
  // What the 16 unsigned codes of 4 bits stand for instead; optional.
  std::vector<float> code_book;
  int64_t bits = 8, group = 1, block_rows = 1;
  bool high_first = false;

  int64_t outputs() const { return codes.size(-2); }
  int64_t codes_per_byte() const { return 8 / bits; }
  int64_t depth() const { return codes.size(-1) * codes_per_byte(); }

  void verify() const;
  // Of the first or the second code of each byte: its number, and the weight.
  Value numbers(int64_t place, DType dtype) const;
  Value weights(int64_t place, DType dtype) const;
  // All the weights.
  Value unpack(DType dtype) const;
};

// `x`, of [rows, depth], times the transposed weights. The result has the wide dtype.
struct PackedMatmul {
  Value x;
  PackedWeights weights;
  // With experts, how many consecutive rows go to each. Rows after the last give zeros.
  Value sizes;
  Precision precision = Precision::Highest;

  Value build() const;
  static PackedMatmul of(const Node& node, const Values& operands);
};

}  // namespace tpu::ir
