#include "platform/cuda/cuda.h"

#include <dlfcn.h>

#include "ir/build/builder.h"
#include "lower/expand.h"
#include "platform/tpu/attention.h"

namespace tpu::platform {

namespace {

namespace fs = std::filesystem;

// An H100 SXM, from NVIDIA's data sheet and its table of compute capabilities.
constexpr const char* kTargetConfig = R"(
  platform_name: "CUDA"
  device_description_str: "NVIDIA H100 80GB HBM3"
  dnn_version_info { major: 9 minor: 12 }
  runtime_version { major: 13 }
  gpu_device_info {
    cuda_compute_capability { major: 9 minor: 0 }
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    device_memory_size: 85899345920 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  })";

fs::path wheels_beside(const fs::path& plugin) {
  return (plugin.parent_path() / "../../nvidia").lexically_normal();
}

// cuDNN gives what it gets, so for a float32 result XLA would widen the operands.
ir::Value narrow_convolution(const ir::Node& node, const ir::Values& operands) {
  if (operands[0].dtype() == node.dtype) return {};
  return convert(make(node.op, operands[0].dtype(), node.shape, operands, node.attributes),
                 node.dtype);
}

}  // namespace

int Cuda::count_gpus(const fs::path& nodes) {
  int count = 0;
  std::error_code ignored;
  for (const fs::path& node : fs::directory_iterator(nodes, ignored)) {
    const std::string name = node.filename();
    count += name.starts_with("nvidia") && to_number(name.substr(6)) ? 1 : 0;
  }
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) return count;
  const std::string_view names = visible;
  return names.empty() ? 0 : std::min(count, static_cast<int>(std::ranges::count(names, ',')) + 1);
}

const pjrt::Plugin& Cuda::load(const fs::path& plugin) {
  for (const char* library :
       {"cu13/lib/libcudart.so.13", "cu13/lib/libnvJitLink.so.13", "cu13/lib/libnvrtc.so.13",
        "cu13/lib/libcublasLt.so.13", "cu13/lib/libcublas.so.13", "cu13/lib/libcufft.so.12",
        "cudnn/lib/libcudnn.so.9"}) {
    // One that is not there may be the system's.
    dlopen((wheels_beside(plugin) / library).c_str(), RTLD_LAZY | RTLD_GLOBAL);
  }
  return pjrt::Plugin::load(plugin);
}

pjrt::Topology Cuda::describe_target(const fs::path& plugin) {
  return {load(plugin),
          "",
          {{"topology", std::string("1x1x1")}, {"target_config", std::string(kTargetConfig)}}};
}

pjrt::Options Cuda::compiler_flags(const ir::Graph& graph) const {
  pjrt::Options flags = Platform::compiler_flags(graph);
  // It has ptxas and libdevice.
  std::error_code ignored;
  if (const fs::path toolkit = wheels_beside(plugin_) / "cu13";
      fs::exists(toolkit / "nvvm", ignored))
    flags.emplace_back("xla_gpu_cuda_data_dir", toolkit.string());
  return flags;
}

pjrt::Options Cuda::client_options(const std::optional<Placement>& rank, int gpus) {
  // By default the plugin takes most of the GPU's memory, which PyTorch's CUDA backend may need.
  pjrt::Options options{{"preallocate", false}};
  // The hosts carry the collectives, so ranks may share a GPU.
  if (rank)
    options.emplace_back("visible_devices",
                         std::vector<int64_t>{rank->local_rank % std::max(gpus, 1)});
  return options;
}

lower::Passes Cuda::passes() const {
  using namespace lower;
  return between_common_passes(
      {long_attention_pass(pallas_, /*chip=*/""), paged_attention_pass(pallas_, /*chip=*/""),
       rewriting("expand-packed-products", ir::Op::PackedMatmul, expand_packed_matmul),
       rewriting("expand-ragged-products", ir::Op::RaggedMatmul, expand_ragged_matmul),
       rewriting("narrow-convolutions", ir::Op::Convolve, narrow_convolution),
       rewriting("expand-long-products", ir::Op::Matmul, expand_long_matmul)});
}

}  // namespace tpu::platform
