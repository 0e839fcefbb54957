#pragma once

#include <cstdint>

namespace tpu::cpu_kernels {

// For each row of `keys`, the positions that put it in ascending order. Equal keys keep theirs.
void sort_positions(const uint64_t* keys, int64_t rows, int64_t length, int32_t* positions);

}  // namespace tpu::cpu_kernels
