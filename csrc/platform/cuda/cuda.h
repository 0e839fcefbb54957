#pragma once

#include <filesystem>

#include "pjrt/client.h"
#include "platform/placement.h"
#include "platform/platform.h"
#include "platform/tpu/pallas.h"

namespace tpu::platform {

// It needs nothing but plain StableHLO, so it serves for plugins that we do not know too.
class Cuda final : public Platform {
 public:
  // The GPU that TORCH_TPU_VERIFY can name.
  static constexpr std::string_view kTarget = "h100";

  explicit Cuda(PallasKernels& pallas, std::filesystem::path plugin = {})
      : pallas_(pallas), plugin_(std::move(plugin)) {}

  // Without starting CUDA.
  static int count_gpus(const std::filesystem::path& nodes = "/dev");
  // Programs call cuDNN and cuBLASLt, whose wheels lie where the loader does not look.
  static const pjrt::Plugin& load(const std::filesystem::path& plugin);
  static pjrt::Topology describe_target(const std::filesystem::path& plugin);
  static pjrt::Options client_options(const std::optional<Placement>& rank,
                                      int gpus = count_gpus());
  lower::Passes passes() const override;
  pjrt::Options compiler_flags(const ir::Graph& graph) const override;

 private:
  PallasKernels& pallas_;
  std::filesystem::path plugin_;
};

}  // namespace tpu::platform
