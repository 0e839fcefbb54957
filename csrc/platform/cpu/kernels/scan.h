#pragma once

#include "ir/dims.h"
#include "ir/op.h"

namespace tpu::cpu_kernels {

// Of floats or signed integers of 32 or 64 bits and of rank 3, with Add, Mul, Max or Min.
void scan_middle_axis(ir::Op combiner, ir::DType dtype, const ir::Dims& shape, const void* x,
                      void* result);

}  // namespace tpu::cpu_kernels
