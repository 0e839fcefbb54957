// Nodes that a target lacks, spelled out in those that it has.
#pragma once

#include "ir/node.h"

namespace tpu::target {

ir::Value expand_threefry(const ir::Values& operands);
ir::Value expand_update(const ir::Node& node, const ir::Values& operands);
// Overwriting at one index is an update, which XLA does in place. Gives nothing otherwise.
ir::Value expand_single_scatter(const ir::Node& node, const ir::Values& operands);
// The first few of a long sort, in linear time. Gives nothing for other slices.
ir::Value expand_top_k(const ir::Node& node, const ir::Values& operands);
// By halving, for the combiners that make the TPU compiler abort in a window.
ir::Value expand_scan(ir::Op combiner, const ir::Value& x, int64_t axis);
ir::Value expand_matmul(const ir::Node& node, const ir::Values& operands);
ir::Value expand_ragged_matmul(const ir::Node& node, const ir::Values& operands);
// A TPU reduces across chips with few combiners, and in at most 32 bits. The rest is exchanged and
// then reduced on each chip. Gives nothing for other collectives.
ir::Value expand_reduction_across_ranks(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::target
