#include "platform/cpu/cpu.h"

#include <thread>

#include "host/machine.h"
#include "host/memory.h"
#include "host/settings.h"
#include "ir/build/math.h"
#include "lower/attention.h"
#include "lower/expand.h"
#include "platform/cpu/attention.h"
#include "platform/cpu/block_cache.h"
#include "platform/cpu/convolution.h"
#include "platform/cpu/fusion.h"
#include "platform/cpu/kernel_calls.h"
#include "platform/tpu/attention.h"

namespace tpu::platform {
namespace {

// XLA means to hand a product of narrow floats to a library. If it then simplifies the product into
// one that the library does not take, the program fails as it runs.
ir::Value widen_product(const ir::Node& node, const ir::Values& operands) {
  using namespace ir;
  if (operands[0].dtype() == node.dtype) return {};
  Values wide{convert(operands[0], node.dtype), convert(operands[1], node.dtype)};
  // A product with a vector becomes one loop, which would compute the vector anew for each sum.
  constexpr int64_t kLeastSums = 16;
  for (int64_t side = 0; side < 2 && product(node.shape) >= kLeastSums; ++side) {
    if (node.shape[node.shape.size() - 2 + side] == 1)
      wide[side] = make(Op::Barrier, node.dtype, wide[side].shape(), {wide[side]});
  }
  return with_operands(node, wide);
}

// XLA's library copies a transposed right operand one element at a time, which for a few rows is
// most of the product. So the weights go on the left, and the barrier keeps them there.
ir::Value put_weights_first(const ir::Node& node, const ir::Values& operands) {
  using namespace ir;
  constexpr int64_t kLeastWeights = 1 << 15;
  const auto& [transposed_a, transposed_b, precision] = node.as<attr::Matmul>();
  if (node.shape.size() != 2 || transposed_a || !transposed_b || node.shape[0] == 1 ||
      2 * node.shape[0] > node.shape[1] || operands[1].numel() < kLeastWeights) {
    return {};
  }
  const Value product = make(Op::Matmul, node.dtype, {node.shape[1], node.shape[0]},
                             {operands[1], operands[0]}, node.attributes);
  return swap_last_axes(make(Op::Barrier, node.dtype, product.shape(), {product}));
}

// XLA moves a float8 as a float16, and may then round to that first. After rounding to an odd
// number of six bits, that step is exact.
ir::Value round_to_float8_once(const ir::Node& node, const ir::Values& operands) {
  using namespace ir;
  constexpr int32_t kDropped = (1 << 17) - 1;
  if (!is(node.dtype, kFloat) || width(node.dtype) != 1 || operands[0].dtype() != DType::F32)
    return {};
  const Value bits = bitcast(operands[0], DType::S32);
  const Value odd = (bits | ((bits & kDropped) + kDropped)) & ~kDropped;
  return with_operands(node, {bitcast(odd, DType::F32)});
}

// LLVM spends up to half of its time on unrolling loops, which memory limits anyway. No option of a
// program can stop that, but XLA_FLAGS can, which the plugin reads once, as it starts.
class LessUnrolling {
 public:
  LessUnrolling() {
    if (const char* given = std::getenv(kVariable)) before_ = given;
    const std::string flags = before_.value_or("");
    // Anything else names a file of flags, which is left as it is.
    const size_t first = flags.find_first_not_of(" \t\r\n");
    if (first != std::string::npos && flags[first] != '-') return;
    setenv(kVariable,
           str("--xla_backend_extra_options=xla_cpu_disable_loop_unrolling ", flags).c_str(), 1);
  }
  LessUnrolling(const LessUnrolling&) = delete;
  LessUnrolling& operator=(const LessUnrolling&) = delete;
  ~LessUnrolling() { before_ ? setenv(kVariable, before_->c_str(), 1) : unsetenv(kVariable); }

 private:
  static constexpr const char* kVariable = "XLA_FLAGS";
  std::optional<std::string> before_;
};

}  // namespace

pjrt::Client Cpu::connect(const pjrt::Plugin& plugin) {
  cache_large_blocks_of(plugin.path());
  const LessUnrolling while_it_starts;
  return {plugin, {{"cpu_device_count", int64_t{settings::cpu_devices()}}}};
}

bool Cpu::register_kernels(const pjrt::Plugin& plugin, const CpuKernels& kernels) {
  const auto add = [&](const auto& kernel) {
    return plugin.register_host_handler(kernel.first, kernel.second);
  };
  return settings::cpu_kernels() && !kernels.empty() && std::ranges::all_of(kernels, add);
}

lower::Passes Cpu::passes() const {
  using namespace lower;
  // The kernel for convolutions only takes groups of channels.
  Passes own{rewriting("group-by-channels", group_by_channels)};
  if (has_kernels_) {
    own.insert(own.end(), {{"call-convolution-kernel", use_convolution_kernel},
                           {"call-attention-kernels", use_attention_kernels},
                           {"call-kernels", use_cpu_kernels}});
  }
  // What no kernel took becomes loops. Barriers come last, since those loops need them too.
  own.insert(own.end(),
             {long_attention_pass(pallas_, /*chip=*/""),
              paged_attention_pass(pallas_, /*chip=*/""),
              rewriting("expand-packed-products", ir::Op::PackedMatmul, expand_packed_matmul),
              rewriting("expand-ragged-products", ir::Op::RaggedMatmul, expand_ragged_matmul),
              rewriting("put-weights-first", ir::Op::Matmul, put_weights_first),
              rewriting("widen-products", ir::Op::Matmul, widen_product),
              rewriting("round-to-float8-once", ir::Op::Convert, round_to_float8_once),
              {"limit-fusion", limit_fusion},
              rewriting("separate-updates", separate_update),
              // Sooner than elsewhere, for the sake of its softmax.
              rewriting("expand-attention", ir::Op::Attention, dense_attention),
              rewriting("fold-rows-into-lanes", ir::Op::Reduce, fold_rows_into_lanes)});
  Passes all = between_common_passes(own);
  if (has_kernels_) all.insert(all.begin(), rewriting("call-lapack", ir::Op::Linalg, call_lapack));
  return all;
}

pjrt::Options Cpu::compiler_flags(const ir::Graph& graph) const {
  pjrt::Options flags = Platform::compiler_flags(graph);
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
  if (has_kernels_ && has_small_loops(graph)) {
    // Only the kernels can use more cores then, and XLA's other threads would be in their way.
    disabled += ",cpu-parallel-task-assigner";
    flags.emplace_back("xla_cpu_enable_concurrency_optimized_scheduler", false);
  }
  flags.emplace_back("xla_disable_hlo_passes", disabled);
  return flags;
}

Hash Cpu::fingerprint() const { return Hash().add(has_kernels_).add(host::cpu_description()); }

// The plugin allocates once a program has its inputs. A failure would then take those with it, if
// the system did not kill the process first.
void Cpu::require_memory(int64_t bytes, const std::function<void()>& finish_work) const {
  // Asking takes as long as touching a megabyte. The reserve is for reporting the error.
  constexpr int64_t kMostCredit = 128 << 20, kReserve = 32 << 20;
  if (credit_.fetch_sub(bytes) >= bytes) return;
  // Blocks are rounded up, and kernels take scratch memory of their own.
  const int64_t needed = bytes + std::min(bytes / 8, kMostCredit) + kReserve;
  int64_t free = host::host_memory().available - kMostCredit - 3 * promised_;
  if (needed > free) {
    finish_work();
    promised_ = 0;
    free = host::host_memory().available;
  }
  if (needed > free) {
    release_cached_blocks();
    host::release_free_heap();
    free = host::host_memory().available;
  }
  credit_ = std::clamp<int64_t>((free - needed) / 2, 0, kMostCredit);
  if (needed > free) {
    throw Error(ErrorKind::OutOfMemory,
                str("device \"tpu\" is out of memory: it needs ", needed >> 20,
                    " MB more, and the host lets this process have ", free >> 20, " MB more"));
  }
  promised_ = std::max(promised_.load(), bytes);
}

void Cpu::release_cached_memory() const { release_cached_blocks(); }

}  // namespace tpu::platform
