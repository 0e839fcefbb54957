#pragma once

#include "ir/node.h"

namespace tpu::ir {

// A matrix of [outputs, depth], or one for each expert, kept as codes of 4 or 8 bits. A weight is
// the number of its code times a scale, plus an offset.
struct PackedWeights {
  // With 8 bits, int8 or a float8. With 4, bytes that hold two codes, the first in the low bits
  // unless `high_first`.
  Value codes;
  // One for each `block_rows` outputs and each `group` of the depth. Offsets are optional.
  Value scales, offsets;
  // The 16 float32 numbers of 4-bit codes. Without it, a code stands for itself minus 8.
  Value code_book;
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
