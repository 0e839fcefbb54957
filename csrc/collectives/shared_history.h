#pragma once

#include "shapes/buckets.h"

namespace tpu::collectives {

// The programs that a team has agreed on for one outline of trace. Each rank has a copy, and
// changes it only by what all have told each other. So a program can be named by its place.
class SharedHistory {
 public:
  struct Variant {
    shapes::Padding padding;
    std::vector<bool> donatable;
    std::vector<ir::Numbers> replicas;
    bool may_split = true, is_exact = true;
    // Of all the above. It is the same on every rank.
    Hash hash;
    // Of all else that this rank brought to it. It serves only while that stays.
    Hash own;
  };

  // What one rank thinks, or several together. Bit i stands for variant i.
  struct Vote {
    int64_t state;
    // Those that have room for every rank, and those that are not too large for some rank.
    int64_t fitting = 0, suiting = 0;
    // For how many runs no rank's numbers have changed.
    int64_t steady_runs;

    void merge(const Vote& other);
  };
  Vote vote(const ir::Numbers& numbers, const Hash& own);

  // Given the vote of the whole team. Null if they need a new variant.
  std::shared_ptr<const Variant> choose(const Vote& vote);

  // The paddings to try for these numbers of all ranks, the best first, and whether each is exact.
  std::vector<std::pair<shapes::Padding, bool>> propose(const shapes::Trace& trace,
                                                        const std::vector<ir::Numbers>& numbers,
                                                        const Vote& vote, bool may_pad);
  void add(std::shared_ptr<const Variant> variant);

 private:
  // The cheapest first.
  std::vector<std::shared_ptr<const Variant>> variants_;
  shapes::Pattern pattern_;
  // Of all that has been done to the two above.
  Hash state_;
  ir::Numbers latest_;
  int64_t steady_runs_ = 0;
};

}  // namespace tpu::collectives
