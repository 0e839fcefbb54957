#pragma once

#include "ir/graph.h"

namespace tpu::ir {

// Throws, naming the node, unless the graph is closed and each node has the operands, attributes
// and type that its op calls for. Passes build nodes unchecked, so this is what checks a pass.
void verify(const Graph& graph);

}  // namespace tpu::ir
