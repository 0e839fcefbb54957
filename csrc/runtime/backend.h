// The choice of platform, and its one PJRT client.
#pragma once

#include <map>

#include "pjrt/client.h"
#include "platform/target.h"
#include "platform/tpu/placement.h"
#include "support/hash.h"

namespace tpu::runtime {

inline constexpr int kMostDevices = 64;

// What the layers above tell the runtime before it starts.
struct Installation {
  // The path of the plugin for "tpu", "cpu" or "cuda", or nothing if it is not installed.
  std::map<std::string, std::string> plugins;
  // XLA FFI handlers by name.
  std::map<std::string_view, void*> cpu_kernels;
  // Runs flash.py, if JAX is installed; and the files that decide what it gives.
  std::vector<std::string> flash_command, flash_files;
};
Installation& installation();
Hash flash_fingerprint();
// Throws, saying what to install, if the plugin is missing.
const std::string& plugin_path(const std::string& platform);

// None of these starts PJRT. With wrong settings the count is 1, and the first use reports them.
std::string platform_name();
int device_count() noexcept;
// A rank of a job has one device. So that both `tpu:0` and `tpu:LOCAL_RANK` work, every index below
// the count stands for this one. It is -1 in a lone process.
int own_device() noexcept;
// Makes this process a rank, once the ranks have met. `current` is its current device.
void place(const Placement& placement, int current);

bool started();
// PJRT's threads do not survive a fork, so a child of a started process cannot use it.
bool in_bad_fork();
void require_not_forked();

class Backend {
 public:
  // Starts PJRT on the first call.
  static const Backend& get();

  const std::string& platform() const { return platform_; }
  const pjrt::Client& client() const { return client_; }
  PJRT_Device* device(int index) const;
  const target::Target& target() const { return target_; }

  // Everything besides the program that decides what the compiler produces.
  const Hash& fingerprint() const { return fingerprint_; }

 private:
  explicit Backend(const std::string& platform);

  std::string platform_;
  pjrt::Client client_;
  target::Target target_;

  Hash fingerprint_;
};

}  // namespace tpu::runtime
