// Some rows times the transpose of a much larger matrix, as in a linear layer. The product is
// computed transposed: the rows are copied into panels, and the weights pass over them as strips,
// straight from where they lie. So memory is read once, while the arithmetic goes on.
#pragma once

#include "platform/cpu/kernels/vector/tile.h"

namespace tpu::cpu_kernels::TPU_ISA {

// The depth is taken in multiples of this.
inline constexpr int64_t kDepthUnit = 8 * kLanes;
// The weights are read once for each this many rows.
inline constexpr int64_t kMostRows = 256;

// Gives the weights of `count` outputs from `output` on, for `depth` from `k` on. It may use
// `room`, of Strip::floats(depth).
using Strips =
    std::function<Strip(int64_t output, int64_t count, int64_t k, int64_t depth, float* room)>;

// `product.b` is only used to fetch ahead, and may be null.
void multiply_by_weights(const Product& product, const Strips& strips, bool pairs);

}  // namespace tpu::cpu_kernels::TPU_ISA
