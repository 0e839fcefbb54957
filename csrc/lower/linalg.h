#pragma once

#include "ir/node.h"

namespace tpu::lower {

// A rule for ir::rewrite, which spells a Linalg out in loops and products.
ir::Value expand_linalg(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::lower
