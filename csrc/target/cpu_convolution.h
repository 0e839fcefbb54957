#pragma once

#include "ir/graph.h"

namespace tpu::target {

// Hands convolutions to CpuKernel::Convolve, along with what it can do to each value while that is
// still in a register: a bias, a normalisation by known statistics, a residual and a ReLU.
ir::Graph use_convolution_kernel(const ir::Graph& graph);

}  // namespace tpu::target
