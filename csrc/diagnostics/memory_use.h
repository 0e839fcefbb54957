#pragma once

#include <cstdint>

#include "support/locks.h"

namespace tpu::diagnostics {

// The memory of one device: its buffers, and in the peak the scratch space of its programs.
class MemoryUse {
 public:
  struct Amount {
    int64_t current = 0, peak = 0, allocated = 0, freed = 0;
  };
  struct Snapshot {
    Amount bytes, buffers;
  };

  void allocate(int64_t bytes);
  void free(int64_t bytes);
  void borrow(int64_t bytes);
  void reset_peak();
  void reset_totals();
  // Takes the peaks and totals back to what they were.
  void forget_since(const Snapshot& earlier);
  Snapshot snapshot();

 private:
  SpinLock mutex_;
  Snapshot use_;
};

}  // namespace tpu::diagnostics
