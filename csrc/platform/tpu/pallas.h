// Our own Pallas kernels, which src/torch_tpu/_pallas/script.py exports.
#pragma once

#include <string>
#include <unordered_map>

#include "diagnostics/reports.h"
#include "ir/node.h"

namespace tpu::platform {

class PallasKernels {
 public:
  // Interpreted is for tests: the kernels then serve every platform.
  enum class Mode : uint8_t { Off, On, Interpreted };

  // Runs the script, and is empty without JAX; and the files that decide what it gives.
  struct Exporter {
    std::vector<std::string> command, files;
  };

  struct Request {
    // The module that has the kernel.
    std::string_view name;
    std::vector<std::pair<std::string_view, int64_t>> settings;
    // Those that are null are left out.
    std::vector<std::pair<std::string_view, ir::Value>> arguments;
    std::vector<ir::Type> results;
  };

  PallasKernels(const Exporter& exporter, diagnostics::Reports& reports)
      : exporter_(exporter), reports_(reports) {}

  void set_mode(Mode mode) { mode_ = mode; }
  Hash fingerprint() const;
  // Gives nothing where the platform runs no kernels, or JAX cannot export this one.
  ir::Values call(const Request& request, const std::string& chip);

  bool has_failed() const { return has_failed_; }

 private:
  std::atomic<bool> has_failed_{false};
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
