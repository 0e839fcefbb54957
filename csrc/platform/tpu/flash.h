// Attention as a Pallas kernel, which src/torch_tpu/_pallas/flash.py exports.
#pragma once

#include <string>
#include <unordered_map>

#include "diagnostics/reports.h"
#include "ir/build/builder.h"
#include "lower/pipeline.h"

namespace tpu::platform {

class FlashKernels {
 public:
  // Interpreted is for tests: the kernel then serves every platform.
  enum class Mode : uint8_t { Off, On, Interpreted };

  // Runs flash.py, and is empty without JAX; and the files that decide what it gives.
  struct Exporter {
    std::vector<std::string> command, files;
  };

  FlashKernels(const Exporter& exporter, diagnostics::Reports& reports)
      : exporter_(exporter), reports_(reports) {}

  void set_mode(Mode mode) { mode_ = mode; }
  Hash fingerprint() const;
  // Attention over long sequences calls the kernel where that applies, and is tiled where not.
  lower::Pass long_attention_pass(bool for_tpu);

 private:
  // As lower::tiled_attention. Gives nothing where the kernel does not apply.
  ir::Values attend(const ir::Attention& in, bool for_tpu);
  std::shared_ptr<const ir::Foreign> find_or_export(const std::vector<std::string>& arguments);
  std::shared_ptr<const ir::Foreign> run_exporter(const Hash& key,
                                                  const std::vector<std::string>& arguments);

  const Exporter& exporter_;
  diagnostics::Reports& reports_;
  std::atomic<Mode> mode_{Mode::On};
  Mutex mutex_;
  // Null for one that JAX failed to export.
  std::unordered_map<Hash, std::shared_ptr<const ir::Foreign>> exported_;
};

}  // namespace tpu::platform
