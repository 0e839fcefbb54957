#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "support/spin_lock.h"

namespace tpu::runtime {

// Decides when a stream of ops that nobody reads has grown long enough to run.
//
// It looks at the stream alone, never at a clock. Past a soft limit it finds the period of the
// stream and cuts after a whole number of them, so that a loop yields the same program each time.
class CutPolicy {
 public:
  static CutPolicy& of(int device);

  // `op` tells one PyTorch op from another. Returns whether to cut now.
  bool record_op(uint32_t op);
  void record_upload(int64_t bytes);
  // Gives how many ops there were, and the time at which the timeline first saw one, or 0.
  std::pair<size_t, int64_t> reset();

 private:
  static constexpr size_t kSoftOps = 8192;

  SpinLock mutex_;
  std::vector<uint32_t> ops_;
  int64_t uploaded_bytes_ = 0;
  int64_t since_ = 0;
  size_t next_search_ = kSoftOps;
  size_t period_ = 0;
};

}  // namespace tpu::runtime
