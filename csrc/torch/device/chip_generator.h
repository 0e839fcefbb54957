// The accelerator's own random generator, which TORCH_TPU_RANDOM chooses.
#pragma once

#include "ir/node.h"

namespace tpu::device {

bool uses_chip_generator();
// Words of 32 bits, which depend on the four words of `seed` and on `shape`, and not on padding.
ir::Value chip_bits(const ir::Value& seed, const ir::Dims& shape);

}  // namespace tpu::device
