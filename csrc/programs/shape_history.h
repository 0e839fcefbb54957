#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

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

  // Notes that `numbers`, for which `key` stands, found no exact program. If they come often, they
  // should get one and stop paying for padding. Where that is `slow_to_compile`, it is prepared in
  // the background and taken a fixed count of occurrences later, so that timing decides nothing.
  enum class Verdict : uint8_t { Pad, PadAndPrepare, Exact };
  Verdict judge_miss(const Hash& key, const ir::Numbers& numbers, bool slow_to_compile);

  // Notes that a padded program ran with these values of its symbols. If they grow steadily and are
  // near its capacity, this gives the padding that they will need next; but only once.
  std::optional<shapes::Padding> foresee(const shapes::Trace& trace, const Padded& padded,
                                         const ir::Numbers& values);

  // From now on, the numbers in which `other` differs from what was seen before count as varying.
  void widen_pattern(const shapes::Pattern& other);
  // All that has varied, once it has been widened.
  shapes::Pattern pattern();
  // What is known before choosing a padding for `numbers`.
  shapes::Occurrences occurrences(const ir::Numbers& numbers);

  // A fitted program that does less work than it is allowed saves the difference. Once much has
  // been saved, sizes that no program suits are rare, and a larger one takes them at the cost of
  // some of that. So over any run from its start, the work stays within what is allowed.
  bool can_afford(const shapes::Padding::Work& work);
  void account(const shapes::Padding::Work& work);

  // The paddings that have been compiled, the cheapest first.
  Paddings paddings();
  bool has_paddings();
  void add(shapes::Padding padding);
  // They are kept on disk, so that another process can find the programs.
  std::string serialize();
  void adopt(std::string_view serialized, const shapes::Trace& trace);

 private:
  Mutex mutex_;
  std::optional<shapes::Pattern> pattern_;
  // The numbers of the last two occurrences, which tell a size that grows step by step.
  ir::Numbers latest_, previous_;
  // Of the misses: the greatest of each number, and their count.
  ir::Numbers highest_;
  int64_t misses_ = 0;
  double saved_work_ = 0;
  std::vector<std::vector<bool>> donations_;
  Paddings paddings_;
  std::deque<Hash> recent_misses_;
  int exact_programs_earned_ = 0;
  // For those that are being prepared, the occurrences until they are taken.
  std::unordered_map<Hash, int> countdowns_;
  // The symbols of the latest padded run, how they differed from those of the run before, and for
  // how many runs they have differed so.
  ir::Numbers values_, changes_;
  int steady_runs_ = 0;
  std::unordered_set<Hash> outgrown_;
};

}  // namespace tpu::programs
