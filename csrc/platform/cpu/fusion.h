// Steers XLA:CPU's fusion.
#pragma once

#include "ir/graph.h"

namespace tpu::platform {

// XLA:CPU copies cheap ops into every fusion that uses them. A residual stream is one long cheap
// sum, so each layer would recompute all before it. This puts barriers where that sets in, and into
// very long chains.
ir::Graph limit_fusion(const ir::Graph& graph);

// XLA:CPU shares even loops of a few thousand elements among its threads. Where most are that
// small, as in decoding, waking those threads costs more than they save, and they crowd out the
// kernels'.
bool has_small_loops(const ir::Graph& graph);

// A rule for ir::rewrite. XLA:CPU fuses the computing of an update into writing it in place, even
// if it reads the buffer that is being written, and so gives wrong results. Barriers prevent that.
ir::Value separate_update(const ir::Node& node, const ir::Values& operands);

// A rule for ir::rewrite. XLA:CPU finds the greatest or least of a row one element after another,
// and that of a column ten times as fast. So a long row is first folded into one vector.
ir::Value fold_rows_into_lanes(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::platform
