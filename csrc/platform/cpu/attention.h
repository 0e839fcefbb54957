#pragma once

#include "ir/graph.h"

namespace tpu::platform {

// Hands attention to CpuKernel::Attend, and its gradient to CpuKernel::AttendBackward. They read
// only the keys that are there and visible, where the expansion would mask all the others.
ir::Graph use_attention_kernels(const ir::Graph& graph);

}  // namespace tpu::platform
