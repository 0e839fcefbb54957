// Nodes that a platform lacks, spelled out in those that it has. Each is a rule for ir::rewrite.
#pragma once

#include "ir/node.h"

namespace tpu::lower {

ir::Value expand_threefry(const ir::Node& node, const ir::Values& operands);
ir::Value expand_update(const ir::Node& node, const ir::Values& operands);
// Fits the operands of a foreign function to its own sizes, and its results to the node's.
ir::Value expand_call(const ir::Node& node, const ir::Values& operands);
// Overwriting at one index is an update, which XLA does in place. Gives nothing otherwise.
ir::Value expand_single_scatter(const ir::Node& node, const ir::Values& operands);
// The first few of a long sort, in linear time. Gives nothing for other slices.
ir::Value expand_top_k(const ir::Node& node, const ir::Values& operands);
// By halving, since LogAddExp in a window makes the TPU compiler abort.
ir::Value expand_log_scan(const ir::Node& node, const ir::Values& operands);
// Only XLA:CPU multiplies matrices of 64-bit integers. Gives nothing for other dtypes.
ir::Value expand_long_matmul(const ir::Node& node, const ir::Values& operands);
ir::Value expand_ragged_matmul(const ir::Node& node, const ir::Values& operands);
// The weights are an elementwise function of the codes, for XLA to fuse into the product.
ir::Value expand_packed_matmul(const ir::Node& node, const ir::Values& operands);
// A TPU reduces across chips with few combiners, and in at most 32 bits. The rest is exchanged and
// then reduced on each chip. Gives nothing for other collectives.
ir::Value expand_reduction_across_ranks(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::lower
