#pragma once

#include "blocks/sequence.h"

namespace tpu::blocks {

// In the units of Costs::work: the bytes that a CPU moves in one, a launch, and compiling an item.
inline constexpr double kBytesPerWork = 40 << 10, kWorkOfALaunch = 64, kWorkOfCompiling = 4096;

// What it costs to compile, to run and to cut a range of items. All is estimated from the graph,
// so the blocks are the same on every machine.
class Costs {
 public:
  explicit Costs(const Sequence& sequence);

  // The time to compile it, in the time for a typical item.
  double size(int32_t first, int32_t end) const { return sums_[end].size - sums_[first].size; }
  // The time to record and run it, in the time that the host takes to record a typical item.
  double work(int32_t first, int32_t end) const { return sums_[end].work - sums_[first].work; }
  // The bytes that it computes.
  double bytes(int32_t first, int32_t end) const { return sums_[end].bytes - sums_[first].bytes; }

  bool may_cut_before(int32_t item) const { return may_cut_[item]; }
  // The bytes that were just computed and are about to be used, which a cut here has to store.
  double crossing(int32_t item) const { return crossing_[item]; }

 private:
  struct Sums {
    double size = 0, work = 0, bytes = 0;
  };

  std::vector<Sums> sums_;
  std::vector<double> crossing_;
  std::vector<bool> may_cut_;
};

}  // namespace tpu::blocks
