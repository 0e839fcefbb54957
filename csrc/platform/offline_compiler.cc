#include "platform/offline_compiler.h"

#include "pjrt/compile_options.h"

namespace tpu::platform {

pjrt::Statistics OfflineCompiler::compile(const ir::Graph& graph,
                                          const std::vector<int64_t>& donations,
                                          const std::vector<int64_t>& ranks,
                                          const pjrt::Options& extra_flags) const {
  return compile(platform_->to_stablehlo(graph, donations), ranks, extra_flags);
}

pjrt::Statistics OfflineCompiler::compile(std::string stablehlo, const std::vector<int64_t>& ranks,
                                          const pjrt::Options& extra_flags) const {
  pjrt::Options flags = platform_->compiler_flags({});
  flags.insert(flags.end(), extra_flags.begin(), extra_flags.end());
  diagnostics::Dump dump(str(Hash().add(stablehlo).hex(), '.', target_), reports_);
  dump.add_stablehlo(stablehlo, flags);
  return topology_.compile(std::move(stablehlo), pjrt::compile_options(flags, ranks));
}

}  // namespace tpu::platform
