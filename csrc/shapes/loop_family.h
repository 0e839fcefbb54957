// A Python loop that takes a turn for each token gives each length a structure of its own, so no
// structure returns to show which of its numbers vary. Such traces form a *family*: they are made
// of the same kinds of node. Their numbers cannot be compared by position, so they are compared by
// *role*, which is the set of all the kinds of node and axis that a class of sizes belongs to.
#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "shapes/symbols.h"

namespace tpu::shapes {

// Equal for the traces of a family. Nothing if the trace walks along no axis.
std::optional<Hash> family_of(const Trace& trace);

class LoopFamily {
 public:
  // The first symbols are the sizes, in the order in which they were first recorded. They mean the
  // same in every member. Each of the others is one offset.
  struct Member {
    Pattern pattern;
    int64_t size_count = 0;
  };

  // Notes a trace. Gives its pattern, once a loop has been seen to follow a size.
  std::optional<Member> observe(const Trace& trace);
  bool follows_sizes() const { return follows_sizes_; }

  // What a trace has in each role.
  struct Observation {
    std::unordered_map<uint64_t, std::unordered_set<int64_t>> sizes, offsets;
    // For an axis that it walks along, the most steps that it takes.
    std::unordered_map<uint64_t, int64_t> steps;
  };

 private:
  std::deque<Observation> recent_;
  bool follows_sizes_ = false;
};

}  // namespace tpu::shapes
