#pragma once

#include <filesystem>
#include <optional>

#include "diagnostics/reports.h"
#include "pjrt/plugin.h"

namespace tpu::diagnostics {

// Under TORCH_TPU_DUMP_DIR, leaves a program there: its graph after each pass as NAME.ir, its
// StableHLO as NAME.mlir and, once compiled, what XLA made of it as NAME.hlo.
class Dump {
 public:
  Dump(std::string name, Reports& reports);
  Dump(const Dump&) = delete;
  Dump& operator=(const Dump&) = delete;
  ~Dump();

  bool is_on() const { return directory_.has_value(); }
  void add_graph(std::string_view title, const std::string& text);
  // Adds to the `flags` with which it must be compiled while this lives.
  void add_stablehlo(const std::string& text, pjrt::Options& flags);

 private:
  bool write(std::string_view suffix, const std::string& text);

  std::string name_;
  Reports& reports_;
  std::optional<std::filesystem::path> directory_;
  std::string graphs_, latest_graph_;
  // XLA writes many files here, of which one is kept.
  std::optional<std::filesystem::path> workspace_;
};

}  // namespace tpu::diagnostics
