// The types and attributes of StableHLO, as text.
#pragma once

#include <string>

#include "ir/node.h"

namespace tpu::lower {

std::string tensor_type(ir::DType dtype, const ir::Dims& shape);
// Without braces; empty if the op has none.
std::string attributes_of(const ir::Node& node);

// Empty if the node has no StableHLO form.
std::string_view name_of(const ir::Node& node);

}  // namespace tpu::lower
