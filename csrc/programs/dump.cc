#include "programs/dump.h"

#include <unistd.h>

#include <fstream>

#include "diagnostics/metrics.h"
#include "host/settings.h"
#include "support/text.h"

namespace tpu::runtime {

namespace fs = std::filesystem;

Dump::Dump(const std::string& name, const std::string& stablehlo, pjrt::Options& flags) {
  const auto directory = settings::dump_directory();
  if (!directory) return;
  std::error_code ignored;
  fs::create_directories(*directory, ignored);
  if (!(std::ofstream(*directory / (name + ".mlir")) << stablehlo << std::flush)) {
    report(Report::Kind::Warning, str("cannot write to TORCH_TPU_DUMP_DIR, ", directory->string()));
    return;
  }
  workspace_ = *directory / str(name, '.', getpid());
  flags.emplace_back("xla_dump_to", workspace_->string());
  flags.emplace_back("xla_dump_hlo_as_text", true);
}

Dump::~Dump() {
  if (!workspace_) return;
  std::error_code error;
  for (fs::directory_iterator it(*workspace_, error), end; !error && it != end;
       it.increment(error)) {
    if (it->path().string().ends_with("after_optimizations.txt"))
      fs::rename(it->path(), fs::path(*workspace_).replace_extension("hlo"), error);
  }
  fs::remove_all(*workspace_, error);
}

}  // namespace tpu::runtime
