#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

namespace tpu::runtime {

#define TPU_FOR_EACH_COUNTER(X) \
  X(compilations)               \
  X(cache_hits_memory)          \
  X(cache_hits_disk)            \
  X(executions)                 \
  X(padded_executions)          \
  X(collectives)                \
  X(cpu_fallbacks)              \
  X(bytes_to_device)            \
  X(bytes_to_host)              \
  X(programs_verified)

struct Metrics {
#define TPU_COUNTER(name) std::atomic<int64_t> name{0};
  TPU_FOR_EACH_COUNTER(TPU_COUNTER)
#undef TPU_COUNTER
  std::atomic<double> compile_seconds{0};
};
Metrics& metrics();

// The memory of one device: its buffers, and in the peak the scratch space of its programs.
class MemoryUse {
 public:
  struct Amount {
    int64_t current = 0, peak = 0, allocated = 0, freed = 0;
  };
  struct Snapshot {
    Amount bytes, buffers;
  };

  static MemoryUse& of(int device);

  void allocate(int64_t bytes);
  void free(int64_t bytes);
  void borrow(int64_t bytes);
  void reset_peak();
  void reset_totals();
  // Takes the peaks and totals back to what they were.
  void forget_since(const Snapshot& earlier);
  Snapshot snapshot();

 private:
  std::mutex mutex_;
  Snapshot use_;
};

// Something to tell the user. Reports queue up, because the listener takes Python's lock and
// so must not run under any of ours.
struct Report {
  enum class Kind : uint8_t { Warning, Compilation };
  Kind kind;
  std::string text;
};
void report(Report::Kind kind, std::string text);
void deliver_reports();
void set_report_listener(void (*listener)(const Report&));

}  // namespace tpu::runtime
