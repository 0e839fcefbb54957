#pragma once

#include <stdexcept>

#include "shapes/padded_axes.h"

namespace tpu::shapes {

// The program has to be compiled exactly.
class CannotPad : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The padded form of a node, given the padded forms of its operands. It looks at symbols alone,
// never at the sizes that the node happens to have.
ir::Value pad(const Trace& trace, int32_t position, const ir::Values& operands,
              const Symbols& symbols, const PaddedAxes& axes);

}  // namespace tpu::shapes
