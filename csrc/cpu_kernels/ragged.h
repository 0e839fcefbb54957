#pragma once

#include <cstdint>
#include <span>

namespace tpu::cpu_kernels {

// As ir::ragged_matmul, except that the rows after the last group are not written.
struct RaggedProduct {
  const void* a;  // [rows, depth]
  const void* b;  // By rows, a matrix for each group. Otherwise [rows, columns].
  void* result;
  std::span<const int32_t> sizes;
  int64_t rows, depth, columns;
  bool by_rows;
  bool transposed;  // The matrices of `b` are [columns, depth].
  bool bfloat16;    // Of all three, which are float32 otherwise.
};

void multiply_ragged(const RaggedProduct& product);

}  // namespace tpu::cpu_kernels
