#pragma once

#include "pjrt/client.h"
#include "platform/platform.h"

namespace tpu::platform {

// An accelerator's real compiler, for devices that need not be present.
class OfflineCompiler {
 public:
  OfflineCompiler(std::string target, pjrt::Topology topology,
                  std::unique_ptr<const Platform> platform, diagnostics::Reports& reports)
      : target_(std::move(target)),
        topology_(std::move(topology)),
        platform_(std::move(platform)),
        reports_(reports) {}

  // Both throw if the compiler refuses the program. The replica of each of `ranks` gets that
  // device.
  pjrt::Statistics compile(const ir::Graph& graph, const std::vector<int64_t>& donations,
                           const std::vector<int64_t>& ranks,
                           const pjrt::Options& extra_flags = {}) const;
  pjrt::Statistics compile(std::string stablehlo, const std::vector<int64_t>& ranks = {},
                           const pjrt::Options& extra_flags = {}) const;

 private:
  std::string target_;
  pjrt::Topology topology_;
  std::unique_ptr<const Platform> platform_;
  diagnostics::Reports& reports_;
};

}  // namespace tpu::platform
