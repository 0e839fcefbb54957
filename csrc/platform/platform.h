// All that differs between platforms. The rest of the product asks a platform what it can do, and
// never which one it is.
#pragma once

#include <string>

#include "diagnostics/diagnostics.h"
#include "diagnostics/dump.h"
#include "lower/pipeline.h"
#include "pjrt/plugin.h"

namespace tpu::platform {

struct Capabilities {
  // The plugin connects the devices of several processes. Otherwise their hosts carry collectives.
  bool has_interconnect = false;
  // Collectives between processes may be part of a larger program.
  bool fuses_collectives = false;
  // Otherwise Pallas kernels are interpreted.
  bool runs_tpu_kernels = false;
  // The device is the host's own cores and memory, which it shares with everything else there.
  bool is_host = false;
};

class Platform {
 public:
  virtual ~Platform() = default;

  virtual Capabilities capabilities() const { return {}; }
  virtual lower::Passes passes() const = 0;
  // For an empty graph, those that all programs get.
  virtual pjrt::Options compiler_flags(const ir::Graph& graph) const;
  // Whatever else of this platform decides what a program is compiled to.
  virtual Hash fingerprint() const { return {}; }
  // Whether some kernel could not be had. What is lowered then is too slow to be kept on disk.
  virtual bool has_lost_kernels() const { return false; }

  // Throws OutOfMemory if a launch needs more `bytes` than there are, and the plugin would not
  // refuse it safely. `finish_work` waits for what is running.
  virtual void require_memory(int64_t /*bytes*/,
                              const std::function<void()>& /*finish_work*/) const {}
  virtual void release_cached_memory() const {}

  // Runs the passes and prints the result. `donations` is as ir::pair_donations gives it.
  std::string to_stablehlo(const ir::Graph& graph, const std::vector<int64_t>& donations,
                           const lower::Observer& observer = {}) const;
};

// Adds the graphs to the dump, and verifies them, where either is wanted.
lower::Observer observe_passes(const diagnostics::Diagnostics& diagnostics,
                               diagnostics::Dump& dump);

}  // namespace tpu::platform
