#pragma once

#include <atomic>
#include <cstdint>

namespace tpu::diagnostics {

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
  // Those above count a program once, however many blocks it has. These are for tests and
  // benchmarks.
  std::atomic<int64_t> blocks_compiled{0}, launches{0};
};

}  // namespace tpu::diagnostics
