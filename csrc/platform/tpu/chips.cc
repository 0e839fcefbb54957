#include "platform/tpu/chips.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "support/error.h"

namespace tpu::platform {
namespace {

namespace fs = std::filesystem;

std::string first_word(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

// Processes end, and others' files are forbidden, so errors only cut the list short.
std::vector<fs::path> entries(const fs::path& directory) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error))
    found.push_back(entry->path());
  std::ranges::sort(found);
  return found;
}

fs::path link_target(const fs::path& link) {
  std::error_code ignored;
  return fs::read_symlink(link, ignored);
}

// Up to v4 the chips have a driver of their own, and later ones go through VFIO.
fs::path node_of(const fs::path& device) {
  if (const auto own = entries(device / "accel"); !own.empty()) return "/dev" / own[0].filename();
  const fs::path group = link_target(device / "iommu_group");
  return group.empty() ? group : "/dev/vfio" / group.filename();
}

std::string command_of(const fs::path& process) {
  std::string command;
  std::getline(std::ifstream(process / "cmdline"), command);
  std::ranges::replace(command, '\0', ' ');
  return command.substr(0, std::min<size_t>(command.find_last_not_of(' ') + 1, 200));
}

}  // namespace

std::vector<Chip> find_chips(const fs::path& pci_devices) {
  // Google's virtual disks and network cards have the same vendor.
  constexpr std::string_view kGoogle = "0x1ae0";
  const std::map<std::string, std::string> generations{
      {"0x0027", "v3"},  {"0x005e", "v4"}, {"0x0062", "v5p"}, {"0x0063", "v5e"},
      {"0x006f", "v6e"}, {"0x0076", "v7"}, {"0x007c", "v8t"}, {"0x0083", "v8i"}};
  std::vector<Chip> chips;
  for (const fs::path& device : entries(pci_devices)) {
    if (first_word(device / "vendor") != kGoogle) continue;
    const auto known = generations.find(first_word(device / "device"));
    if (known != generations.end()) chips.push_back({known->second, node_of(device)});
  }
  return chips;
}

std::vector<Chip> given_chips(std::vector<Chip> chips, const fs::path& root) {
  std::erase_if(chips, [&](const Chip& chip) {
    std::error_code ignored;
    return !chip.node.empty() && !fs::exists(root / chip.node.relative_path(), ignored);
  });
  return chips;
}

const std::vector<Chip>& host_chips() {
  static const auto& chips = *new std::vector<Chip>(given_chips(find_chips()));
  return chips;
}

void require_free(const std::vector<Chip>& chips, const fs::path& processes) {
  for (const fs::path& process : entries(processes)) {
    const std::string id = process.filename();
    if (id.find_first_not_of("0123456789") != std::string::npos || id == str(getpid())) continue;
    for (const fs::path& descriptor : entries(process / "fd")) {
      const fs::path file = link_target(descriptor);
      TPU_REQUIRE(
          file.empty() || std::ranges::count(chips, file, &Chip::node) == 0, "the TPU chip ",
          file.string(), " is held by process ", id, " (", command_of(process),
          "). A chip serves one process at a time: end that one, or choose other chips with "
          "TPU_VISIBLE_CHIPS");
    }
  }
}

void isolate_libtpu() {
  if (host_chips().empty()) setenv("TPU_SKIP_MDS_QUERY", "1", /*replace=*/0);
}

}  // namespace tpu::platform
