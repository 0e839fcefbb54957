#pragma once

#include "ir/graph.h"

namespace tpu::platform {

// Hands convolutions to CpuKernel::Convolve, along with what it can do to each value while that is
// still in a register: a bias, a normalisation by known statistics, a residual and a ReLU.
ir::Graph use_convolution_kernel(const ir::Graph& graph);

// A rule for ir::rewrite. The gradient of a grouped convolution's weights has groups in its batch.
// XLA:CPU would convolve each with all the others and mask the result, so they move to the
// channels.
ir::Value group_by_channels(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::platform
