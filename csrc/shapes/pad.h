#pragma once

#include <stdexcept>

#include "shapes/padded_axes.h"

namespace tpu::ir {

// The program has to be compiled exactly.
class CannotPad : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The padded form of `node`, given the padded forms of its operands. It looks at symbols alone,
// never at the sizes that `node` happens to have.
Value pad(const Node& node, const Values& operands, const Symbols& symbols, const PaddedAxes& axes);

}  // namespace tpu::ir
