#pragma once

#include "collectives/group.h"
#include "collectives/shared_history.h"

namespace tpu::collectives {

// What a rank is about to do. agreement.h tells how these are exchanged.
struct Intent {
  // NOLINTNEXTLINE(performance-enum-size): an intent travels as numbers of this size.
  enum class Kind : int64_t { Alone, AloneAndWaiting, Counts, Promise, Offer };

  Kind kind;
  // Of a collective: its kind, combiner, dtype and count of elements. Of a program: the count of
  // its collectives, and the hash of its outline.
  std::array<int64_t, 4> subject{};
  SharedHistory::Vote vote{};
  // For each of a program's first groups, the hash of the sizes that it exchanges.
  std::array<int64_t, 8> exchanged{};

  static Intent alone(Kind kind, const ir::Collective& collective, const ir::Value& x);

  bool matches(const Intent& other) const { return kind == other.kind && subject == other.subject; }
  void post(Group& group) const;
  // Those of all members.
  std::vector<Intent> share(Group& group) const;
};

// Throws unless all match, and says what two of the members were doing.
void require_matching(const Group& group, const std::vector<Intent>& intents);

}  // namespace tpu::collectives
