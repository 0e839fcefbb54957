#pragma once

#include <future>

#include "host/disk_cache.h"
#include "ir/graph.h"
#include "pjrt/client.h"
#include "support/recent_map.h"

namespace tpu::runtime {

struct Program {
  pjrt::Executable executable;
  // The shapes of buffers, padding included.
  std::vector<ir::Dims> parameter_shapes, result_shapes;
  // As ir::pair_donations gives it.
  std::vector<int64_t> donations;
  int64_t temporary_bytes = 0;
  // As TORCH_TPU_DUMP_DIR names it.
  Hash key;

  // As pjrt::Executable::execute, but counted and profiled.
  pjrt::Execution execute(int device, std::span<PJRT_Buffer* const> arguments,
                          std::span<const int64_t> kept = {}, int launch_id = 0) const;
};
using ProgramPtr = std::shared_ptr<const Program>;

// How to make a program. It is only called upon to compile or verify, so a hit builds nothing.
struct Recipe {
  Hash key;
  std::function<ir::Graph()> graph;
  std::vector<bool> donatable;
  pjrt::Options flags;
  // For a program with collectives, the rank of each replica; and the id of its device, if the
  // plugin connects them.
  std::vector<int64_t> ranks, devices;
};

// Compiled programs, in memory and on disk. Used under the launch lock.
class ProgramCache {
 public:
  static ProgramCache& get();

  // Each gives null on a miss.
  ProgramPtr from_memory(const Hash& key);
  ProgramPtr from_disk(const Recipe& recipe);
  // `reason` is for the user.
  ProgramPtr compile(const Recipe& recipe, const std::string& reason);
  ProgramPtr find_or_compile(const Recipe& recipe, const std::string& reason);

  DiskCache& disk() { return disk_; }
  void clear_memory() { memory_.clear(); }

 private:
  ProgramCache();

  RecentMap<Hash, ProgramPtr> memory_;
  DiskCache disk_;
  Hash compiling_key_;
  std::future<pjrt::Executable> compiling_;
};

}  // namespace tpu::runtime
