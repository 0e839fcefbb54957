#include "target/target.h"

#include "ir/math.h"
#include "target/expand.h"
#include "target/stablehlo.h"

namespace tpu::target {
namespace {

using namespace ir;

// XLA:CPU is many times slower than memory allows when a few rows meet a large matrix, as in
// decoding: it packs the matrix, and widens it if it is bfloat16, on every call.
Value few_row_product(const Node& node, const Values& operands) {
  constexpr int64_t kMostRows = 16;
  constexpr int64_t kSmallestMatrix = 1 << 14;
  const Value& matrix = operands[1];
  const bool supported = matrix.dtype() == DType::BF16 || matrix.dtype() == DType::F32;
  if (!supported || matrix.rank() != 2 || node.shape[0] > kMostRows ||
      matrix.numel() < kSmallestMatrix) {
    return {};
  }
  const Value rows = node.attributes[0] != 0 ? swap_last_axes(operands[0]) : operands[0];
  const CpuKernel kernel =
      node.attributes[1] != 0 ? CpuKernel::RowsTimesTransposed : CpuKernel::RowsTimesMatrix;
  return make(Op::Kernel, node.dtype, node.shape, {widen(rows), matrix},
              {static_cast<int64_t>(kernel)});
}

}  // namespace

std::string Target::to_stablehlo(const Graph& graph, const std::vector<int64_t>& donations) const {
  const Graph expanded = rewrite(graph, [](const Node& node, const Values& operands) {
    if (node.op == Op::Attention) return expand_attention(node, operands);
    if (node.op == Op::Threefry) return expand_threefry(operands);
    if (node.op == Op::Update) return expand_update(node, operands);
    return Value();
  });
  const Graph tuned = rewrite(expanded, [this](const Node& node, const Values& operands) {
    if (node.op != Op::Matmul) return Value();
    // Only XLA:CPU multiplies matrices of 64-bit integers.
    if (platform != Platform::Cpu && is(node.dtype, kInteger) && width(node.dtype) == 8) {
      return expand_matmul(node, operands);
    }
    return cpu_kernels ? few_row_product(node, operands) : Value();
  });
  return print_stablehlo(tuned, donations);
}

pjrt::Options Target::compiler_flags() const {
  // Excess precision would let fusion skip roundings that PyTorch makes.
  pjrt::Options flags{{"xla_allow_excess_precision", false}};
  // The fast forms of min and max swallow NaN.
  if (platform == Platform::Cpu) flags.emplace_back("xla_cpu_enable_fast_min_max", false);
  return flags;
}

}  // namespace tpu::target
