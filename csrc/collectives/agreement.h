#pragma once

#include "collectives/group.h"
#include "programs/selector.h"

namespace tpu::collectives {

// Checks that the ranks are about to do the same, so that a mismatch is an error and not a hang.
class Agreement {
 public:
  explicit Agreement(Groups& groups) : groups_(groups) {}

  // For a trace with collectives, the one program that all ranks of the job then run. Sizes are
  // exact, and offsets that differ between ranks become run-time inputs. Without an interconnect,
  // the hosts carry the collectives.
  programs::Selection select(const shapes::Trace& trace, std::vector<bool> donatable,
                             const pjrt::Options& flags, bool has_interconnect,
                             programs::ProgramCache& cache);

  // What each member gave, for an all-to-all of uneven parts.
  std::vector<ir::Numbers> share_counts(Group& group, const ir::Numbers& counts);
  void require_same(Group& group, const ir::Collective& collective, const ir::Value& x);

  // A program whose collectives the hosts carry needs their connections to itself. `wait` waits
  // for the latest of those, and is called before the hosts next talk.
  void yield_to(std::function<void()> wait);
  void wait_for_hosts();

 private:
  std::vector<ir::Numbers> require_same(Group& group, const ir::Numbers& intent);

  Groups& groups_;
  Mutex mutex_;
  std::function<void()> wait_;
};

}  // namespace tpu::collectives
