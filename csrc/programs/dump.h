#pragma once

#include <filesystem>
#include <optional>

#include "pjrt/plugin.h"

namespace tpu::runtime {

// Under TORCH_TPU_DUMP_DIR, leaves a program there as NAME.mlir and, once compiled, as NAME.hlo.
class Dump {
 public:
  // Adds to the `flags` with which it must be compiled while this lives.
  Dump(const std::string& name, const std::string& stablehlo, pjrt::Options& flags);
  Dump(const Dump&) = delete;
  Dump& operator=(const Dump&) = delete;
  ~Dump();

 private:
  // XLA writes many files here, of which one is kept.
  std::optional<std::filesystem::path> workspace_;
};

}  // namespace tpu::runtime
