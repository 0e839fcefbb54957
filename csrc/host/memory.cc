#include "host/memory.h"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>

namespace tpu::host {
namespace {

using std::filesystem::path;

// Of a file whose lines begin with a name and a number.
std::map<std::string, int64_t> fields_of(const path& file) {
  std::map<std::string, int64_t> fields;
  std::ifstream text(file);
  for (std::string line, name; std::getline(text, line);) {
    if (int64_t number = 0; std::istringstream(line) >> name >> number) fields[name] = number;
  }
  return fields;
}

// Nothing if the file is missing, or says "max".
std::optional<int64_t> number_in(const path& file) {
  int64_t number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

void restrict(HostMemory& memory, int64_t limit, int64_t used) {
  memory.total = std::min(memory.total, limit);
  memory.available = std::clamp<int64_t>(limit - used, 0, memory.available);
}

// What the two versions of control groups call things.
struct Names {
  const char *mount, *limit, *usage, *active_files, *inactive_files;
};
constexpr Names kVersion1{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                          "total_active_file", "total_inactive_file"};
constexpr Names kVersion2{"sys/fs/cgroup", "memory.max", "memory.current", "active_file",
                          "inactive_file"};

// A limit on any group above ours holds too. In a container only the topmost of them may exist.
void restrict_to_group(HostMemory& memory, const path& root, const Names& names, path group) {
  for (;; group = group.parent_path()) {
    const path folder = root / names.mount / group;
    const std::optional<int64_t> limit = number_in(folder / names.limit);
    // Version 1 writes a huge number for none.
    if (limit && *limit < INT64_MAX / 2) {
      // The system drops cached files before it ends a process.
      auto use = fields_of(folder / "memory.stat");
      restrict(memory, *limit,
               number_in(folder / names.usage).value_or(0) - use[names.active_files] -
                   use[names.inactive_files]);
    }
    if (group.empty()) return;
  }
}

}  // namespace

HostMemory host_memory(const path& root) {
  HostMemory memory;
  if (auto machine = fields_of(root / "proc/meminfo"); machine.contains("MemAvailable:"))
    memory = {(machine["MemAvailable:"] + machine["SwapFree:"]) << 10, machine["MemTotal:"] << 10};

  // Each line is "number:controllers:group", and version 2 names no controllers.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, group; std::getline(groups, number, ':') &&
                                               std::getline(groups, controllers, ':') &&
                                               std::getline(groups, group);) {
    if (controllers.empty() || ("," + controllers + ",").find(",memory,") != std::string::npos) {
      restrict_to_group(memory, root, controllers.empty() ? kVersion2 : kVersion1,
                        path(group).relative_path());
    }
  }

  for (const auto& [resource, field] :
       {std::pair(RLIMIT_AS, "VmSize:"), std::pair(RLIMIT_DATA, "VmData:")}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) continue;
    restrict(memory, static_cast<int64_t>(limit.rlim_cur),
             fields_of(root / "proc/self/status")[field] << 10);
  }
  return memory;
}

}  // namespace tpu::host
