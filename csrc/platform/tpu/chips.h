// The TPU chips of this host, as Linux shows them. Nothing here opens one.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tpu::platform {

// A v7 chip shows as two of these, and is two devices.
struct Chip {
  std::string generation;
  // What a process holds open while it uses the chip; empty if no driver is bound.
  std::filesystem::path node;
};

// In the order of their addresses, which is how TPU_VISIBLE_CHIPS numbers them.
std::vector<Chip> find_chips(const std::filesystem::path& pci_devices = "/sys/bus/pci/devices");
// A container sees all chips in sysfs, but has the nodes of only those that it was given.
std::vector<Chip> given_chips(std::vector<Chip> chips, const std::filesystem::path& root = "/");
// Looked up once.
const std::vector<Chip>& host_chips();

// Throws, naming the process, if another holds one of `chips`.
void require_free(const std::vector<Chip>& chips, const std::filesystem::path& processes = "/proc");

// Keeps libtpu from asking a cloud metadata server about chips that are not there.
void isolate_libtpu();

}  // namespace tpu::platform
