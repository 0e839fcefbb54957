// The choice among the platforms, and the start of one.
#pragma once

#include <map>

#include "pjrt/client.h"
#include "platform/cpu/cpu.h"
#include "platform/offline_compiler.h"
#include "platform/tpu/tpu.h"
#include "platform/verifier.h"

namespace tpu::platform {

// What the layers above know to be installed.
struct Installation {
  // The path of the plugin for "tpu", "cpu" or "cuda", where there is one.
  std::map<std::string, std::string> plugins;
  CpuKernels cpu_kernels;
  PallasKernels::Exporter pallas_exporter;
};

// A platform that has been started.
struct Backend {
  std::string name;
  pjrt::Client client;
  std::unique_ptr<const Platform> platform;
  // Everything besides the program that decides what the compiler produces.
  Hash fingerprint;
  // Whether its devices were chosen for good, so that the process cannot become a rank any more.
  bool has_claimed_devices = false;
  bool has_memory_limit = false;
};

class Platforms {
 public:
  explicit Platforms(diagnostics::Diagnostics& diagnostics)
      : diagnostics_(diagnostics),
        pallas_(installation_.pallas_exporter, diagnostics.reports),
        tpu_(pallas_) {}

  // Before anything else is asked of it.
  void install(Installation installation) { installation_ = std::move(installation); }

  // These start nothing. The name is "tpu", "cpu", "cuda" or the path of a plugin.
  static std::string chosen_name();
  static int devices_of_a_lone_process();
  // libtpu's client waits for the whole slice, so no rank may put off its start.
  static bool ranks_start_together();
  // The number of the one chip that this process may have, if that is so.
  static std::optional<int> only_chip();
  // The name, topology and count of devices of each slice that is known.
  static std::vector<std::tuple<std::string, std::string, int64_t>> slices();
  Backend start(const std::optional<Placement>& rank);

  PallasKernels& pallas() { return pallas_; }
  // For the text of programs, which needs no libtpu.
  const Platform& tpu() const { return tpu_; }
  // For a slice, or "h100". It loads that compiler's plugin.
  const OfflineCompiler& compiler(const std::string& target);
  // Throws, saying what to install, if the plugin is missing.
  const std::string& plugin_path(const std::string& name) const;

  Verifier verifier{*this};

 private:
  pjrt::Client connect(const std::string& name, const std::optional<Placement>& rank) const;
  std::unique_ptr<const Platform> platform_of(const pjrt::Client& client);

  diagnostics::Diagnostics& diagnostics_;
  Installation installation_;
  PallasKernels pallas_;
  Tpu tpu_;
  Mutex mutex_;
  std::map<std::string, std::unique_ptr<OfflineCompiler>> compilers_;
};

}  // namespace tpu::platform
