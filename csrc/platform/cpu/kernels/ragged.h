#pragma once

#include <span>

#include "platform/cpu/kernels/problems.h"

namespace tpu::cpu_kernels {

// As ir::ragged_matmul. Rows after the last group are not written.
// `product` gives all the rows of `a`, and the first matrix of `b`.
void multiply_groups_of_rows(const Product& product, std::span<const int32_t> sizes);
// `product` gives the whole depth, and the first matrix of the result.
void multiply_groups_of_depth(const Product& product, std::span<const int32_t> sizes);
// Each group of rows meets the next matrix of codes, and the next `scales` scales and offsets.
void multiply_packed_groups(PackedProduct product, int64_t scales, std::span<const int32_t> sizes);

}  // namespace tpu::cpu_kernels
