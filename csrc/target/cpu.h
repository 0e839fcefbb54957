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
// sum, so each layer would recompute all before it. This puts barriers where that sets in, and into
// very long chains.
ir::Graph limit_fusion(const ir::Graph& graph);

// A rule for ir::rewrite. XLA:CPU fuses the computing of an update into writing it in place, even
// if it reads the buffer that is being written, and so gives wrong results. Barriers prevent that.
ir::Value separate_update(const ir::Node& node, const ir::Values& operands);

}  // namespace tpu::target
