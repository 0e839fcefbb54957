// The IR as text, for people.
#pragma once

#include <string>

#include "ir/graph.h"

namespace tpu::ir {

std::string to_text(DType dtype, const Dims& shape);
// With the types of its operands.
std::string to_text(const Node& node);
// A line for each node, such as `%2 = Reduce(%1) {combiner=Add, axes=[0]} : Float[4]  //
// aten::sum`.
std::string to_text(const Graph& graph);

}  // namespace tpu::ir
