#pragma once

#include "ir/graph.h"

namespace tpu::platform {

// Throws if a lowered graph has what libtpu 0.0.55 is known to refuse, to abort on, or to take
// minutes over. Other compilers take all of these, so nothing else would notice.
void require_libtpu_accepts(const ir::Graph& graph);

}  // namespace tpu::platform
