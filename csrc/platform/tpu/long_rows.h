#pragma once

#include "ir/graph.h"

namespace tpu::platform {

// A rule for ir::rewrite. The TPU compiler takes many minutes over a reshape to or from a few rows
// of millions of elements, which is how FSDP views its buffers: a row for each rank. It takes a
// second if the rows are cut from a vector, and joined to one, one by one.
ir::Value separate_long_rows(const ir::Node& node, const ir::Values& operands);
// Whether `node` is such a reshape.
bool changes_long_rows(const ir::Node& node);

}  // namespace tpu::platform
