#pragma once

#include "ir/build/paged_attention.h"

namespace tpu::lower {

// A rule for ir::rewrite. Loops over tiles of queries and of keys, as many as are in use.
ir::Value expand_paged_attention(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::lower
