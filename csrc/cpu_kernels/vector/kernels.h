#pragma once

#include "cpu_kernels/problems.h"
#include "cpu_kernels/vector/simd.h"

namespace tpu::cpu_kernels::TPU_ISA {

void multiply(const Product& product);
void convolve(const Convolution& convolution);
void attend(const Attention& attention);

// For one pair of matrices, of which `b` is read once and where it lies. With `pairs`, both hold
// two bfloat16 of their depth in place of each float.
void multiply_few_rows(Product product, bool pairs);

// Calls visit with the matrix's data as a pointer to its elements.
template <class Visit>
void with_elements(const Matrix& matrix, const Visit& visit) {
  matrix.bfloat16 ? visit(static_cast<const BFloat16*>(matrix.data))
                  : visit(static_cast<const float*>(matrix.data));
}

}  // namespace tpu::cpu_kernels::TPU_ISA
