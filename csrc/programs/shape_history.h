#pragma once

#include <deque>

#include "host/disk_cache.h"
#include "shapes/buckets.h"

namespace tpu::runtime {

// All that is known about one structure of trace.
class ShapeHistory {
 public:
  struct Padded {
    shapes::Padding padding;
    Hash hash;
  };

  // Notes an occurrence. Gives the inputs that its program should donate, which are those of an
  // earlier occurrence unless the difference is worth a compile.
  const std::vector<bool>& observe(const shapes::Trace& trace, const std::vector<bool>& donatable);
  // The numbers of the occurrence before the latest; empty if there was none.
  const ir::Numbers& previous() const { return previous_; }

  // Notes that `key` found no exact program. True if it recurs enough to deserve one.
  bool earns_exact_program(const Hash& key);

  const shapes::Pattern& pattern() const { return *pattern_; }
  void widen_pattern(const shapes::Pattern& other);

  // The paddings that have been compiled, the cheapest first.
  const std::vector<Padded>& padded() const { return padded_; }
  void add(shapes::Padding padding);
  // They are kept on disk, so that another process can find the programs.
  void load(const shapes::Trace& trace, const DiskCache& disk);
  void save(const shapes::Trace& trace, DiskCache& disk) const;

 private:
  std::optional<shapes::Pattern> pattern_;
  ir::Numbers latest_, previous_;
  std::vector<std::vector<bool>> donations_;
  std::vector<Padded> padded_;
  std::deque<Hash> recent_misses_;
  int exact_programs_earned_ = 0;
};

}  // namespace tpu::runtime
