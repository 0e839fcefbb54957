#pragma once

#include <future>

#include "host/disk_cache.h"
#include "platform/platforms.h"
#include "programs/block.h"
#include "support/recent_map.h"

namespace tpu::programs {

// Compiles blocks side by side, on threads of its own, and keeps them in memory and on disk. The
// threads of a process, and the processes that share a disk cache, compile a block only once.
class Compiler {
 public:
  class Job;
  using JobPtr = std::shared_ptr<Job>;
  struct Outcome {
    BlockPtr block;
    // Of its text; or 0 if another process compiled it.
    int64_t lines;
  };

  Compiler(const platform::Backend& backend, host::DiskCache& disk,
           diagnostics::Diagnostics& diagnostics);

  // Each gives null on a miss. Neither finds a block whose job nobody has finished, so what they
  // give never depends on how far a compile in the background has got.
  BlockPtr from_memory(const Hash& key);
  BlockPtr from_disk(const Hash& key);

  // Returns at once. A job goes on even if nobody waits for it, and is found again by its key.
  std::vector<JobPtr> start(const std::vector<const BlockSource*>& sources, int threads);
  static int64_t lines_of(const Job& job);
  // Waits, unless it is interrupted. Throws if the compile failed.
  Outcome finish(const JobPtr& job);

  // Keeps the blocks that were used last.
  void shrink_to(size_t count);
  void clear_memory();

 private:
  struct Queue;

  JobPtr lower(const BlockSource& source);
  void serve(Queue& queue);
  Outcome run(Job& job);
  BlockPtr load(const Hash& key);
  BlockPtr remember(const BlockPtr& block);
  JobPtr find_job(const Hash& key);
  void forget(const JobPtr& job);

  const platform::Backend& backend_;
  host::DiskCache& disk_;
  diagnostics::Diagnostics& diagnostics_;

  Mutex mutex_;
  RecentMap<Hash, BlockPtr> memory_;
  RecentMap<Hash, JobPtr> jobs_;
};

}  // namespace tpu::programs
