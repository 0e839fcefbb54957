#pragma once

#include <unordered_map>

#include "runtime/errors/doubt.h"

namespace tpu::runtime {

// Builds the flags by which one device's programs drop updates.
//
// A check that is still pending is in the same program as the update, which uses its flag directly.
// For those that have been launched, the host gives the answer as one of the program's scalars. It
// then has to wait for that launch before it makes the next, which would leave the device idle
// between a backward pass and the optimiser. So a backward pass leaves a Summary on the device.
class Flags {
 public:
  explicit Flags(int device) : device_(device) {}

  // A boolean of rank 0, which is true if updates that depend on `doubt` are dropped.
  ir::Value of(const DoubtPtr& doubt);
  // Has the next cut compute one flag for all of `doubts`, if it computes any of their checks.
  void summarise(const std::vector<DoubtPtr>& doubts);
  // Before a cut, lets go of the recorder's nodes.
  void reset(Recorder recorder);

 private:
  class Builder;
  // What a recorder has built since its last cut: for doubts that spoil, and for those that only
  // had an update dropped.
  struct Built {
    Recorder recorder;
    uint64_t reports;
    std::array<std::unordered_map<DoubtPtr, ir::Value>, 2> flags;
  };

  int device_;
  SpinLock mutex_;
  std::list<Built> built_;
};

}  // namespace tpu::runtime
