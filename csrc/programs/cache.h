#pragma once

#include <future>

#include "host/disk_cache.h"
#include "platform/platforms.h"
#include "programs/program.h"
#include "support/recent_map.h"

namespace tpu::programs {

// Compiled programs, in memory and on disk. Any number of threads may use it at once. Those that
// want the same program share one compile.
class ProgramCache {
 public:
  ProgramCache(platform::Platforms& platforms, const platform::Backend& backend,
               diagnostics::Diagnostics& diagnostics);

  // Each gives null on a miss.
  ProgramPtr from_memory(const Hash& key);
  ProgramPtr from_disk(const Recipe& recipe);
  // `reason` is for the user.
  ProgramPtr compile(const Recipe& recipe, const std::string& reason);
  ProgramPtr find_or_compile(const Recipe& recipe, const std::string& reason);

  host::DiskCache& disk() { return disk_; }
  void clear_memory();

 private:
  struct Compile;

  std::shared_ptr<Compile> lower(const Recipe& recipe, const ir::Graph& graph);
  void run(Compile& compile);
  void forget(const Compile& compile);
  ProgramPtr remember(const ProgramPtr& program);

  platform::Platforms& platforms_;
  const platform::Backend& backend_;
  diagnostics::Diagnostics& diagnostics_;
  host::DiskCache disk_;

  Mutex mutex_;
  RecentMap<Hash, ProgramPtr> memory_;
  // Until a thread has waited for it to end. One that was interrupted stays, since the same
  // program usually comes again.
  RecentMap<Hash, std::shared_ptr<Compile>> compiles_;
};

}  // namespace tpu::programs
