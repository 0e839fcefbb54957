#include "runtime/host.h"

#include <dlfcn.h>

#include <array>
#include <fstream>

#include "support/error.h"

namespace tpu::runtime {
namespace {

std::string first_word(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

}  // namespace

int count_tpu_chips(const std::filesystem::path& pci_devices) {
  // Google's virtual disks and network cards have the same vendor. In order: v2 and v3, v4, v5p,
  // v5e, v6e, v7.
  constexpr std::string_view kGoogle = "0x1ae0";
  constexpr std::array kChips = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"};
  int count = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(pci_devices, ignored)) {
    if (first_word(entry.path() / "vendor") != kGoogle) continue;
    if (std::ranges::count(kChips, first_word(entry.path() / "device")) > 0) ++count;
  }
  return count;
}

void isolate_libtpu() {
  if (count_tpu_chips() == 0) setenv("TPU_SKIP_MDS_QUERY", "1", /*replace=*/0);
}

std::string cpu_description() {
  std::ifstream info("/proc/cpuinfo");
  std::string description;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    for (const char* field :
         {"vendor_id", "cpu family", "model", "flags", "Features", "CPU part"}) {
      if (line.starts_with(field)) description += line;
    }
  }
  return description;
}

Hash library_fingerprint(const std::filesystem::path& path) {
  // A plugin has hundreds of megabytes. Its two ends hold its build id and its tables.
  constexpr int64_t kSample = 2 << 20;
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  TPU_REQUIRE(file.is_open(), "cannot read ", path.string());
  const int64_t size = file.tellg();
  Hash hash = Hash().add(size);
  std::string sample(std::min(size, kSample), '\0');
  for (const int64_t start : {int64_t{0}, size - std::ssize(sample)}) {
    file.seekg(start).read(sample.data(), std::ssize(sample));
    hash.add(sample);
  }
  return hash;
}

Hash own_fingerprint() {
  Dl_info library{};
  TPU_REQUIRE(dladdr(reinterpret_cast<void*>(&own_fingerprint), &library) != 0,
              "cannot find the file of torch_tpu's core library");
  return library_fingerprint(library.dli_fname);
}

HostMemory host_memory() {
  HostMemory memory{};
  std::ifstream info("/proc/meminfo");
  std::string rest;
  int64_t kilobytes = 0;
  for (std::string field; info >> field >> kilobytes; std::getline(info, rest)) {
    if (field == "MemAvailable:") memory.available = kilobytes * 1024;
    if (field == "MemTotal:") memory.total = kilobytes * 1024;
  }
  return memory;
}

}  // namespace tpu::runtime
