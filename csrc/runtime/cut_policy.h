#pragma once

#include <cstdint>
#include <vector>

#include "diagnostics/timeline.h"
#include "runtime/periods.h"
#include "runtime/recorder.h"
#include "support/locks.h"

namespace tpu::runtime {

// Decides when a stream of ops that nobody reads has grown long enough to run.
//
// It looks at the stream alone, never at a clock. Past a soft limit it finds the period of the
// stream and cuts between two turns, so that a loop yields the same program each time. A loop over
// batches of changing sizes would not, so once that is seen it is cut after every turn.
class CutPolicy {
 public:
  CutPolicy(int device, diagnostics::Timeline& timeline) : device_(device), timeline_(timeline) {}

  // Returns whether to cut now.
  bool record_op(Recorder recorder, RecordedOp op);
  void record_upload(Recorder recorder, int64_t bytes);
  // Begins the stream anew, at a cut.
  void reset(Recorder recorder);
  // Forgets the loops of a recorder too.
  void forget(Recorder recorder);

 private:
  static constexpr size_t kSoftOps = 8192, kFirstSearch = 16;

  struct Stream {
    Recorder recorder;
    std::vector<RecordedOp> ops;
    // For each count of its first ops, a polynomial hash of their ids. It may lag behind.
    std::vector<uint64_t> prefixes;
    // In all, and since the last op.
    int64_t uploaded_bytes = 0, latest_bytes = 0;
    // When the timeline first saw an op, or 0.
    int64_t since = 0;
    size_t next_search = kSoftOps, next_search_for_batches = kFirstSearch;
    std::optional<Period> period;
    bool has_changing_batches = false, ends_with_turn = false;
  };
  // The ops for one batch. They are known from then on, as in the evaluation after the next epoch.
  struct Turn {
    Recorder recorder;
    size_t length;
    uint64_t hash, power;
  };

  static void search(Stream& stream);
  void learn_turn(Stream& stream, size_t length);

  int device_;
  diagnostics::Timeline& timeline_;
  SpinLock mutex_;
  // Of the recorders that have ops pending, which are few.
  std::vector<Stream> streams_;
  std::vector<Turn> turns_;
};

}  // namespace tpu::runtime
