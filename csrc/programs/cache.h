#pragma once

#include "programs/compiler.h"
#include "programs/program.h"

namespace tpu::programs {

// Programs, in memory and on disk. Any number of threads may use it at once.
//
// A program that is one block is kept on disk as that block. Of one that was split, the disk has
// the blocks, by what they compute, and a note that they exist; its schedule is found again.
class ProgramCache {
 public:
  ProgramCache(platform::Platforms& platforms, const platform::Backend& backend,
               diagnostics::Diagnostics& diagnostics);

  // Each gives null on a miss.
  ProgramPtr from_memory(const Hash& key);
  ProgramPtr from_disk(const Recipe& recipe);
  // Compiles those of its blocks that no other program has. `reason` is for the user.
  ProgramPtr compile(const Recipe& recipe, const std::string& reason);
  ProgramPtr find_or_compile(const Recipe& recipe, const std::string& reason);
  // Begins that work in the background. Nothing changes for anyone until `compile` is called.
  void prepare(const Recipe& recipe);

  // From now on `key` finds `program`, until that is evicted.
  void replace(const Hash& key, ProgramPtr program);

  host::DiskCache& disk() { return disk_; }
  void clear_memory();

 private:
  struct Draft;

  ProgramPtr complete(const Recipe& recipe, Draft& draft);
  ProgramPtr remember(const Hash& key, const ProgramPtr& program);
  void leave_mappings_free(size_t new_blocks);

  platform::Platforms& platforms_;
  diagnostics::Diagnostics& diagnostics_;
  host::DiskCache disk_;
  Compiler compiler_;

  Mutex mutex_;
  RecentMap<Hash, ProgramPtr> memory_;
  // The sum of their counts of blocks.
  size_t blocks_in_memory_ = 0;
  std::atomic<size_t> blocks_since_check_ = 0;
};

}  // namespace tpu::programs
