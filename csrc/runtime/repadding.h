#pragma once

#include "runtime/buffer.h"

namespace tpu::runtime {

// The memory of each input, once it has the padding that a program expects. An upload that is still
// on the host is sent with that, and the others are copied on the device. Nothing is read back. A
// cut counts as one compilation, so copies `for_new_program` count as more blocks of that.
std::vector<AllocationPtr> padded_as(const std::vector<const ir::Node*>& inputs,
                                     const std::vector<ir::Type>& types,
                                     bool for_new_program = false);

}  // namespace tpu::runtime
