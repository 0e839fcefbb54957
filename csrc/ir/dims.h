// Lists of sizes, axes and strides.
#pragma once

#include <vector>

#include "support/inline_vector.h"

namespace tpu::ir {

using Dims = InlineVector<int64_t, 5>;
using Numbers = std::vector<int64_t>;

inline int64_t product(const Dims& dims) {
  int64_t result = 1;
  for (const int64_t size : dims) result *= size;
  return result;
}

// 0, 1, ..., count - 1.
Dims all_axes(int64_t count);
// The items of `dims` at `axes`, and those not at `axes`.
Dims select_axes(const Dims& dims, const Dims& axes);
Dims remove_axes(const Dims& dims, const Dims& axes);
Dims row_major_strides(const Dims& shape);

// Calls visit(row, offset) for each row along the last axis of `shape`, laid out with `strides`.
template <class Visit>
void for_each_row(const Dims& shape, const Dims& strides, const Visit& visit) {
  const int64_t rows = product(shape.slice(0, shape.size() - 1));
  for (int64_t row = 0; row < rows; ++row) {
    int64_t offset = 0;
    for (int64_t axis = shape.size() - 2, rest = row; axis >= 0; rest /= shape[axis--]) {
      offset += rest % shape[axis] * strides[axis];
    }
    visit(row, offset);
  }
}

}  // namespace tpu::ir
