#include "platform/cpu/cpu.h"

#include <thread>

#include "host/machine.h"
#include "host/settings.h"
#include "lower/expand.h"
#include "platform/cpu/block_cache.h"
#include "platform/cpu/convolution.h"
#include "platform/cpu/fusion.h"
#include "platform/cpu/kernel_calls.h"

namespace tpu::platform {

pjrt::Options Cpu::prepare(const pjrt::Plugin& plugin) {
  cache_large_blocks_of(plugin.path());
  return {{"cpu_device_count", int64_t{settings::cpu_devices()}}};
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
                           {"call-kernels", use_cpu_kernels}});
  }
  // What no kernel took becomes loops. Barriers come last, since those loops need them too.
  own.insert(own.end(),
             {flash_.long_attention_pass(/*for_tpu=*/false),
              rewriting("expand-ragged-products", ir::Op::RaggedMatmul, expand_ragged_matmul),
              {"limit-fusion", limit_fusion},
              rewriting("separate-updates", separate_update)});
  return between_common_passes(own);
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
  if (has_kernels_ && has_small_loops(graph)) disabled += ",cpu-parallel-task-assigner";
  flags.emplace_back("xla_disable_hlo_passes", disabled);
  return flags;
}

Hash Cpu::fingerprint() const { return Hash().add(has_kernels_).add(host::cpu_description()); }

// The plugin allocates once a program has its inputs. A failure would then take those with it, if
// the system did not kill the process first.
void Cpu::require_memory(int64_t bytes, const std::function<void()>& finish_work) const {
  constexpr int64_t kNegligibleBytes = 256 << 20;
  const auto free_bytes = [] {
    const host::HostMemory memory = host::host_memory();
    return memory.total == 0 ? INT64_MAX : memory.available + memory.free_swap;
  };
  if (bytes <= kNegligibleBytes || bytes <= free_bytes()) return;
  finish_work();
  release_cached_blocks();
  if (const int64_t free = free_bytes(); bytes > free) {
    throw Error(ErrorKind::OutOfMemory,
                str("device \"tpu\" is out of memory: a program needs ", bytes >> 20,
                    " MB more, and the host has ", free >> 20, " MB free"));
  }
}

void Cpu::release_cached_memory() const { release_cached_blocks(); }

}  // namespace tpu::platform
