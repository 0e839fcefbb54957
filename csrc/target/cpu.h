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
  // The operands of a RaggedMatmul, and whether it is transposed.
  RaggedMatmul,
  // A value, its dtype, the kind, combiner and group of a Collective, and the previous one's
  // result.
  Collective,
};
inline constexpr std::array<std::string_view, 6> kCpuKernelNames = {
    "torch_tpu_rows_times_matrix", "torch_tpu_rows_times_transposed", "torch_tpu_attend",
    "torch_tpu_update_in_place",   "torch_tpu_ragged_matmul",         "torch_tpu_collective"};

ir::Graph use_cpu_kernels(const ir::Graph& graph);

// XLA:CPU copies cheap ops into every fusion that uses them. A residual stream is one long cheap
// sum, so each layer would recompute all before it. This puts barriers where that sets in, and into
// very long chains.
ir::Graph limit_fusion(const ir::Graph& graph);

// A rule for ir::rewrite. XLA:CPU fuses the computing of an update into writing it in place, even
// if it reads the buffer that is being written, and so gives wrong results. Barriers prevent that.
ir::Value separate_update(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::target
