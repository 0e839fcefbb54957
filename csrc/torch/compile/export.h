#pragma once

#include "torch/compile/compiled_graph.h"

namespace tpu::device {

// For a TPU. Its parameters are the tensors of `inputs`, and all numbers are constants.
std::string export_stablehlo(const Operands& inputs, const Body& body);

}  // namespace tpu::device
