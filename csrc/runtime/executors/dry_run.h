#pragma once

#include <set>

#include "diagnostics/memory_use.h"
#include "runtime/buffer.h"
#include "runtime/executors/runner.h"

namespace tpu::runtime {

// While a run is being planned, programs are noted instead of launched, and their results are
// stand-ins that have sizes but no buffers. So a model of any size takes no memory.
class DryRun final : public Runner {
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

  explicit DryRun(Runtime& runtime) : Runner(runtime, /*is_dry=*/true) {}

  // One at a time, for all threads. This process plays rank 0 of `ranks`.
  void begin(int64_t ranks);
  void end();
  // Counts dry runs from 1, and is 0 outside them.
  int32_t number() const { return number_.load(std::memory_order_relaxed); }

  // What happened since the last call.
  Log take_log();
  std::shared_ptr<const Program> program(int64_t index);

  // A ready value. If it is small and `known` computes it from real data, it can be read.
  static ir::Value stand_in(Device& device, ir::DType dtype, const ir::Dims& shape,
                            ir::Value known = {});

  bool admit_fallback(const std::string& op) override;
  ir::Value upload(Device& device, const void* source, ir::DType dtype,
                   const ir::Dims& shape) override;
  void download(const ir::Value& value, void* destination) override;
  std::unique_ptr<Prepared> prepare(const Request& request) override;
  ir::Value exchange(Device& device, collectives::Group& group, const std::vector<int>& members,
                     const ir::Collective& collective, const ir::Value& x) override;

 private:
  class Noted;
  struct State {
    int64_t ranks = 1;
    std::vector<diagnostics::MemoryUse::Snapshot> real_use;
    std::vector<std::shared_ptr<const Program>> programs;
    std::unordered_map<Hash, int64_t> indices;
    Log log;
  };

  void note(Device& device, const Hash& key, const std::function<Program(int64_t ranks)>& describe);
  // Really computes a stand-in. Gives nothing if it is unknown.
  ir::Value evaluate(const ir::Value& value);

  std::atomic<int32_t> number_{0};
  Mutex mutex_;
  int32_t count_ = 0;
  State state_;
};

}  // namespace tpu::runtime
