// Attention in plain StableHLO.
#pragma once

#include "ir/build/builder.h"
#include "ir/graph.h"

namespace tpu::lower {

// Holds all the scores at once.
ir::Value dense_attention(const ir::Node& node, const ir::Values& operands);

// Holds one tile of the scores at a time, and skips the tiles that no query sees. Gives the output
// and the log-sum-exp, or else the gradients.
ir::Values tiled_attention(const ir::Attention& attention);

// Whether it is worth tiling.
bool is_long(const ir::Attention& attention);

}  // namespace tpu::lower
