#pragma once

#include <deque>

#include "shapes/buckets.h"
#include "support/locks.h"

namespace tpu::programs {

// What the occurrences of one structure of trace have shown: which of its numbers vary, which
// inputs it tends to donate, and with which paddings it has been compiled. The selector decides
// from this alone, so the same sequence of traces always gets the same programs.
class ShapeHistory {
 public:
  struct Padded {
    shapes::Padding padding;
    Hash hash;
  };
  using Paddings = std::vector<std::shared_ptr<const Padded>>;

  // Notes an occurrence, and gives the inputs that its program should donate.
  //
  // Donations are part of a program, so each new set of them would cost a compile. A program also
  // runs with another set than its own, at the cost of copying each input on which the two
  // differ. So this gives the set of an earlier occurrence if those copies are small.
  std::vector<bool> observe(const shapes::Trace& trace, const std::vector<bool>& donatable);

  // Notes that the numbers which `key` stands for found no exact program. True if they have come
  // so often of late that they should get one, and stop paying for padding.
  bool earns_exact_program(const Hash& key);

  // From now on, the numbers in which `other` differs from what was seen before count as varying.
  void widen_pattern(const shapes::Pattern& other);
  // A padding for all that has varied, with room for the sizes of `trace`.
  std::optional<shapes::Padding> choose_padding(const shapes::Trace& trace);

  // The paddings that have been compiled, the cheapest first.
  Paddings paddings();
  void add(shapes::Padding padding);
  // They are kept on disk, so that another process can find the programs.
  std::string serialize();
  void adopt(std::string_view serialized, const shapes::Trace& trace);

 private:
  Mutex mutex_;
  std::optional<shapes::Pattern> pattern_;
  // The numbers of the last two occurrences, which tell a size that grows step by step.
  ir::Numbers latest_, previous_;
  std::vector<std::vector<bool>> donations_;
  Paddings paddings_;
  std::deque<Hash> recent_misses_;
  int exact_programs_earned_ = 0;
};

}  // namespace tpu::programs
