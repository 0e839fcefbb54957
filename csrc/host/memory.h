// How much of the host's memory this process may have.
#pragma once

#include <cstdint>
#include <filesystem>

namespace tpu::host {

// Under the tightest of the machine, the process's control groups, and its limits on address space
// and data. `available` counts swap, unless a control group has a limit.
struct HostMemory {
  int64_t available = INT64_MAX;
  int64_t total = INT64_MAX;
};
// Tests give another `root` for /proc and /sys.
HostMemory host_memory(const std::filesystem::path& root = "/");

}  // namespace tpu::host
