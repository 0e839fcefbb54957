#pragma once

#include <cstdint>

namespace tpu::cpu_kernels {

// Notes that a matrix is about to be read, and says whether it should pass by the caches. Weights
// that do not stay there from one step to the next would only push out what the host needs.
bool should_bypass_caches(const void* data, int64_t bytes);

}  // namespace tpu::cpu_kernels
