// What XLA:CPU does badly, and what it gets instead.
#pragma once

#include "ir/graph.h"

namespace tpu::target {

// The attribute of an Op::Kernel node. csrc/cpu_kernels implements them.
enum class CpuKernel : uint8_t {
  // Float32 rows and a matrix.
  RowsTimesMatrix,
  RowsTimesTransposed,
  // A float32 query, key, value, a float32 bias, scale, key count, and whether it is causal.
  Attend,
  // The operands of a DynamicUpdate. The result shares the buffer of the first.
  UpdateInPlace,
};
inline constexpr std::array<std::string_view, 4> kCpuKernelNames = {
    "torch_tpu_rows_times_matrix", "torch_tpu_rows_times_transposed", "torch_tpu_attend",
    "torch_tpu_update_in_place"};

// A rule for ir::rewrite.
ir::Value use_cpu_kernel(const ir::Node& node, const ir::Values& operands);

// XLA:CPU copies cheap ops into every fusion that uses them. A residual stream is one long cheap
// sum, so each layer would recompute all before it. This puts barriers where that sets in.
ir::Graph limit_recomputation(const ir::Graph& graph);

}  // namespace tpu::target
