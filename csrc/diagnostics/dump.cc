#include "diagnostics/dump.h"

#include <unistd.h>

#include <fstream>

#include "host/settings.h"
#include "support/text.h"

namespace tpu::diagnostics {

namespace fs = std::filesystem;

Dump::Dump(std::string name, Reports& reports)
    : name_(std::move(name)), reports_(reports), directory_(settings::dump_directory()) {}

bool Dump::write(std::string_view suffix, const std::string& text) {
  if (!directory_) return false;
  std::error_code ignored;
  fs::create_directories(*directory_, ignored);
  if (std::ofstream(*directory_ / str(name_, suffix)) << text << std::flush) return true;
  reports_.warn(str("cannot write to TORCH_TPU_DUMP_DIR, ", directory_->string()));
  directory_.reset();
  return false;
}

void Dump::add_graph(std::string_view title, const std::string& text) {
  graphs_ += str("// ", title, text == latest_graph_ ? ": no change\n" : str(":\n", text));
  latest_graph_ = text;
}

void Dump::add_stablehlo(const std::string& text, pjrt::Options& flags) {
  if (!write(".mlir", text)) return;
  workspace_ = *directory_ / str(name_, '.', getpid());
  flags.emplace_back("xla_dump_to", workspace_->string());
  flags.emplace_back("xla_dump_hlo_as_text", true);
}

Dump::~Dump() {
  // Here, so that the graphs up to a pass that fails are kept too.
  if (!graphs_.empty()) write(".ir", graphs_);
  if (!workspace_) return;
  std::error_code error;
  for (fs::directory_iterator it(*workspace_, error), end; !error && it != end;
       it.increment(error)) {
    if (it->path().string().ends_with("after_optimizations.txt"))
      fs::rename(it->path(), fs::path(*workspace_).replace_extension("hlo"), error);
  }
  fs::remove_all(*workspace_, error);
}

}  // namespace tpu::diagnostics
