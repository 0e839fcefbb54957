// While a run is being planned, programs are noted instead of launched, and their results have
// sizes but no buffers. So a model of any size takes no memory.
#pragma once

#include <map>
#include <set>

#include "diagnostics/metrics.h"
#include "ir/build/builder.h"
#include "runtime/buffer.h"
#include "shapes/trace.h"

namespace tpu::runtime {

class DryRun {
 public:
  struct Program {
    ir::Graph graph;
    std::vector<int64_t> donations, ranks;
    pjrt::Options flags;
    double flops = 0;
  };
  struct Run {
    int64_t program;
    // Of all tensors on the device, as it starts.
    int64_t resident_bytes;
  };
  struct Log {
    std::vector<Run> runs;
    std::set<std::string> fallbacks;
    // Reads of values that depend on what is unknown. They gave zeros.
    int64_t guesses = 0;
  };

  // One at a time, for all threads. This process plays rank 0 of `ranks`.
  static void begin(int64_t ranks);
  static void end();
  // Null outside a dry run. Its methods need the launch lock.
  static DryRun* current() { return current_.load(std::memory_order_relaxed); }
  // Counts dry runs from 1, and is 0 outside them.
  static int32_t number() { return current() == nullptr ? 0 : current()->number_; }

  // A ready value. If it is small and `known` computes it from real data, it can be read.
  static ir::Value stand_in(int device, ir::DType dtype, const ir::Dims& shape,
                            ir::Value known = {});
  static bool is_stand_in(const ir::Value& value) {
    return value && is_ready(value) && data_of(value.node()).stands_in;
  }
  static bool is_small(int64_t bytes) { return bytes <= int64_t{16} << 20; }

  // As Invocation::launch.
  std::vector<ir::Value> launch(int device, const shapes::Trace& trace,
                                const std::vector<const ir::Node*>& inputs,
                                const std::vector<bool>& donatable, const pjrt::Options& flags);
  // For a program of one parameter and one result.
  ir::Value launch(int device, const Recipe& recipe);
  // Really computes a stand-in. Gives nothing if it is unknown.
  ir::Value evaluate(const ir::Value& value);

  Log log;
  const Program& program(int64_t index) const { return programs_.at(index); }

 private:
  void note(int device, const Hash& key, const std::function<Program()>& describe);

  static std::atomic<DryRun*> current_;
  int32_t number_ = 0;
  int64_t ranks_ = 1;
  std::vector<MemoryUse::Snapshot> real_use_;
  std::vector<Program> programs_;
  std::unordered_map<Hash, int64_t> indices_;
};

}  // namespace tpu::runtime
