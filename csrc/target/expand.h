// Nodes that a target lacks, spelled out in those that it has.
#pragma once

#include "ir/node.h"

namespace tpu::target {

ir::Value expand_attention(const ir::Node& node, const ir::Values& operands);
ir::Value expand_threefry(const ir::Values& operands);
ir::Value expand_update(const ir::Node& node, const ir::Values& operands);
ir::Value expand_matmul(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::target
