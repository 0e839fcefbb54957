#include "host/machine.h"

#include <dlfcn.h>
#include <malloc.h>
#include <sched.h>

#include <fstream>

#include "support/error.h"

namespace tpu::host {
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

int core_count() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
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

bool is_short_of_mappings() {
  int64_t limit = 0;
  std::ifstream("/proc/sys/vm/max_map_count") >> limit;
  std::ifstream maps("/proc/self/maps");
  return limit > 0 && std::count(std::istreambuf_iterator(maps), {}, '\n') > limit / 4 * 3;
}

void release_free_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace tpu::host
