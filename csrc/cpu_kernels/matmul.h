#pragma once

#include <cstdint>

namespace tpu::cpu_kernels {

// A few rows times a large matrix, which is read from memory once and where it lies.
struct Product {
  const float* rows;   // [row_count, depth]
  const void* matrix;  // [depth, columns], or [columns, depth] if transposed
  float* result;       // [row_count, columns]
  int64_t row_count, depth, columns;
  bool bfloat16;  // Of the matrix, which is float32 otherwise.
  bool transposed;
};

void multiply(const Product& product);

}  // namespace tpu::cpu_kernels
