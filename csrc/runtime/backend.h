// The choice of platform, and its one PJRT client.
#pragma once

#include <map>

#include "pjrt/client.h"
#include "support/hash.h"
#include "target/target.h"

namespace tpu::runtime {

inline constexpr int kMostDevices = 64;

// What the layers above tell the runtime before it starts.
struct Installation {
  // The path of the plugin for "tpu", "cpu" or "cuda", or nothing if it is not installed.
  std::map<std::string, std::string> plugins;
  // XLA FFI handlers by name.
  std::map<std::string_view, void*> cpu_kernels;
};
Installation& installation();
// Throws, saying what to install, if the plugin is missing.
const std::string& plugin_path(const std::string& platform);

// Neither starts PJRT. With wrong settings the count is 1, and the first use reports them.
std::string platform_name();
int device_count() noexcept;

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
