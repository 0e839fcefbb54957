#pragma once

#include <cstdint>
#include <vector>

#include "diagnostics/timeline.h"
#include "runtime/recorder.h"
#include "support/locks.h"

namespace tpu::runtime {

// Decides when a stream of ops that nobody reads has grown long enough to run.
//
// It looks at the stream alone, never at a clock. Past a soft limit it finds the period of the
// stream and cuts after a whole number of them, so that a loop yields the same program each time.
class CutPolicy {
 public:
  CutPolicy(int device, diagnostics::Timeline& timeline) : device_(device), timeline_(timeline) {}

  // `op` tells one PyTorch op from another. Returns whether to cut now.
  bool record_op(Recorder recorder, uint32_t op);
  void record_upload(Recorder recorder, int64_t bytes);
  // Begins the stream anew, at a cut.
  void reset(Recorder recorder);

 private:
  static constexpr size_t kSoftOps = 8192;

  struct Stream {
    Recorder recorder;
    std::vector<uint32_t> ops;
    int64_t uploaded_bytes = 0;
    // When the timeline first saw an op, or 0.
    int64_t since = 0;
    size_t next_search = kSoftOps;
    size_t period = 0;
  };

  int device_;
  diagnostics::Timeline& timeline_;
  SpinLock mutex_;
  // Of the recorders that have ops pending, which are few.
  std::vector<Stream> streams_;
};

}  // namespace tpu::runtime
