// The results of the ops that have several; see has_several_results.
#pragma once

#include <vector>

#include "ir/node.h"

namespace tpu::ir {

std::vector<Type> types_of(const auto& values) {
  std::vector<Type> types;
  types.reserve(values.size());
  for (const Value& value : values) types.push_back({value.dtype(), value.shape()});
  return types;
}

std::vector<Type> result_types(const Node& node);

// Builds such a node, and gives its results.
Values make_several(Op op, Values operands, Attributes attributes);
Value result(const Value& several, int64_t index);
// What a pass replaces such a node with. Its results are `values` themselves, so it never lasts.
Value tuple(Values values);

}  // namespace tpu::ir
