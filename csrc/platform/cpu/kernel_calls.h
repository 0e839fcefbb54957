// Where XLA:CPU's own code is far from the machine's limits, programs call kernels/.
#pragma once

#include "ir/graph.h"

namespace tpu::platform {

// A call passes this number, and then the settings of that kernel.
enum class CpuKernel : uint8_t {
  // The operands of a Matmul. Settings: whether each is transposed.
  Matmul,
  // The operands of a RaggedMatmul; the result is float32. Setting: whether it is transposed.
  RaggedMatmul,
  // Float32 images and weights, and then what is there of `before`, `scale`, `after` and
  // `residual`.
  // Settings: whether each of those is, the bits of `floor`, the groups, and for each axis its
  // stride, dilation, padding and input dilation.
  Convolve,
  // Query, key, value, scale, key count, perhaps a float32 bias, and perhaps the five words and two
  // floats of dropout. The result is a float32 [batch, length, heads, depth], and after it perhaps
  // the log-sum-exp. Settings: whether it is causal, has a bias, has dropout and gives the
  // log-sum-exp; and whether each of the first three is laid out like the result.
  Attend,
  // The same, with the output and its gradient after the value, and the log-sum-exp last. The
  // result holds the three gradients in that layout, each with the heads of the query.
  AttendBackward,
  // The operands of a PagedAttention, with a float32 query. Settings: the window, the dtype of the
  // pages, and whether there is a soft cap.
  AttendToPages,
  // The operands of a PackedMatmul. Settings: the dtypes of its first four operands, and then bits,
  // group, block rows, high first, has offsets, is ragged, has a code book, and any code book.
  PackedMatmul,
  // Unsigned 64-bit keys of rank 2. The result holds the positions that sort each row.
  Sort,
  // The operands of a DynamicUpdate. The result shares the buffer of the first.
  UpdateInPlace,
  // A value, rows to write into it, and their 64-bit positions, which are -1 or in range. The
  // result shares the buffer of the first. Setting: the bytes of an element.
  ScatterInPlace,
  // A value, and the previous collective's result. Settings: dtype, kind, combiner and group.
  Collective,
  // A value of [outer, length, inner]. Settings: its dtype, and the combiner.
  Scan,
  // The same.
  Reduce,
  // The operands of a Linalg. Its results lie one after another, all in the dtype of the first
  // operand. Settings: that dtype, and the fields of attr::Linalg.
  Lapack,
};
inline constexpr std::array kCpuKernelNames = {
    "torch_tpu_matmul",          "torch_tpu_ragged_matmul",
    "torch_tpu_convolve",        "torch_tpu_attend",
    "torch_tpu_attend_backward", "torch_tpu_attend_to_pages",
    "torch_tpu_packed_matmul",   "torch_tpu_sort",
    "torch_tpu_update_in_place", "torch_tpu_scatter_in_place",
    "torch_tpu_collective",      "torch_tpu_scan",
    "torch_tpu_reduce",          "torch_tpu_lapack"};

ir::Value call_kernel(CpuKernel kernel, ir::DType dtype, const ir::Dims& shape, ir::Values operands,
                      ir::Dims settings = {});

// A rule for Linalg nodes.
ir::Value call_lapack(const ir::Node& node, const ir::Values& operands);
ir::Graph use_cpu_kernels(const ir::Graph& graph);

}  // namespace tpu::platform
