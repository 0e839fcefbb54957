#include "platform/target.h"

#include <thread>

#include "lower/attention.h"
#include "lower/expand.h"
#include "lower/stablehlo/printer.h"
#include "platform/cpu/convolution.h"
#include "platform/cpu/fusion.h"
#include "platform/cpu/kernel_calls.h"
#include "platform/tpu/flash.h"
#include "platform/tpu/long_rows.h"

namespace tpu::target {

using namespace ir;

std::string Target::to_stablehlo(const Graph& graph, const std::vector<int64_t>& donations) const {
  Graph lowered = rewrite(graph, [](const Node& node, const Values& operands) {
    if (node.op == Op::Update) return expand_update(node, operands);
    if (node.op == Op::Scan && node.as<attr::Scan>().combiner == Op::LogAddExp)
      return expand_scan(Op::LogAddExp, operands[0], node.as<attr::Scan>().axis);
    if (node.op == Op::Slice) return expand_top_k(node, operands);
    return node.op == Op::Scatter ? expand_single_scatter(node, operands) : Value();
  });
  if (platform == Platform::Cpu) lowered = rewrite(lowered, group_by_channels);
  if (cpu_kernels) lowered = use_cpu_kernels(lowered);
  lowered = rewrite_attention(lowered, [this](const Attention& attention) {
    const Values results = flash_attention(attention, platform == Platform::Tpu);
    return results.empty() ? tiled_attention(attention) : results;
  });
  if (platform != Platform::Tpu) {
    lowered = rewrite(lowered, [](const Node& node, const Values& operands) {
      return node.op == Op::RaggedMatmul ? expand_ragged_matmul(node, operands) : Value();
    });
  }
  if (platform == Platform::Tpu) lowered = rewrite(lowered, separate_long_rows);
  if (platform == Platform::Cpu) lowered = rewrite(limit_fusion(lowered), separate_update);
  lowered = rewrite(lowered, [this](const Node& node, const Values& operands) {
    if (node.op == Op::Attention) return dense_attention(node, operands);
    if (node.op == Op::Collective) return expand_reduction_across_ranks(node, operands);
    if (node.op == Op::Threefry) return expand_threefry(operands);
    // Only XLA:CPU multiplies matrices of 64-bit integers.
    const bool long_product =
        node.op == Op::Matmul && is(node.dtype, kInteger) && width(node.dtype) == 8;
    return long_product && platform != Platform::Cpu ? expand_matmul(node, operands) : Value();
  });
  return print_stablehlo(lowered, donations,
                         platform == Platform::Tpu ? &Foreign::for_tpu : &Foreign::portable);
}

pjrt::Options Target::compiler_flags(const Graph& graph) const {
  // Excess precision would let fusion skip roundings that PyTorch makes.
  pjrt::Options flags{{"xla_allow_excess_precision", false}};
  if (platform == Platform::Cpu) {
    // Each part of the code costs time to set up, and the default is 32 for any number of cores.
    flags.emplace_back("xla_cpu_parallel_codegen_split_count",
                       std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, 32));
    // Where the CPU has such vectors, the kernels use them anyway.
    flags.emplace_back("xla_cpu_prefer_vector_width", int64_t{512});
    // The fast forms of min and max swallow NaN.
    flags.emplace_back("xla_cpu_enable_fast_min_max", false);
    // The first would drop our barriers before fusion, which is what they are for. The second
    // hands small loops to an emitter that cannot handle them.
    std::string disabled = "cse_barrier_expander,small-while-loop-hoisting";
    if (cpu_kernels && has_small_loops(graph)) disabled += ",cpu-parallel-task-assigner";
    flags.emplace_back("xla_disable_hlo_passes", disabled);
  }
  return flags;
}

}  // namespace tpu::target
