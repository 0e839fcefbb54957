// Records PyTorch's control flow as branches and loops of the IR, in a capture or in eager mode.
//
// Each body is given stand-ins for its tensors, and gives tensors or None. These functions throw,
// and change no tensor, if a body needs the host or writes to its inputs.
#pragma once

#include "torch/compile/compiled_graph.h"

namespace tpu::device {

Operands record_branch(const at::Tensor& condition, const Body& if_true, const Body& if_false,
                       const Operands& inputs);

// Both bodies get the carried tensors, and then the `others`.
Operands record_while_loop(const Body& condition, const Body& body, const Operands& initial,
                           const Operands& others);

// The body gets the carried tensors, a row of each of `rows`, and the `others`. It gives the next
// carried tensors, and then what is to be stacked.
Operands record_scan(const Body& body, const Operands& initial, const Operands& rows,
                     const Operands& others);

}  // namespace tpu::device
