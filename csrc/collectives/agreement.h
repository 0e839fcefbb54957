// How ranks come to run one program, and how a mismatch becomes an error and not a hang.
//
// Before a collective or a program with collectives, a rank tells the group its *intent*. Those of
// a group are matched by their order, on connections that no device's work holds up.
//
// Under spmd_safe the intent is a *promise*: it goes to the whole job, and any other answer is an
// error. A compiled graph instead makes an *offer*, to its groups in the order in which it first
// uses them. It goes on to the next group only if all members of this one made the same offer. So a
// rank waits only for ranks that its next collective would have waited for. If the offer is
// declined, each rank runs the collectives one by one.
//
// For that, a rank that runs a collective alone must always say so. With an interconnect it posts
// this and goes on. An offer that meets such a post stands for the offering rank's own post for
// that collective. Without an interconnect the rank waits anyway, and repeats its intent if it
// meets an offer.
#pragma once

#include "collectives/group.h"
#include "collectives/shared_history.h"
#include "collectives/team.h"
#include "programs/selector.h"

namespace tpu::collectives {

class Agreement {
 public:
  explicit Agreement(Groups& groups);

  struct Query {
    const shapes::Trace& trace;
    const std::vector<bool>& donatable;
    const pjrt::Options& flags;
    bool is_promised;
    // Without one, the hosts carry the collectives.
    bool has_interconnect;
    programs::PaddingMode padding;
  };
  // For a trace with collectives, the one program that its ranks then run. Sizes that differ
  // between them or from run to run are padded. Nothing if an offer is declined.
  std::optional<programs::Selection> select(const Query& query, programs::ProgramCache& cache);

  // Each comes before a collective that is a program of its own.
  static void announce(Group& group, const ir::Collective& collective, const ir::Value& x);
  static void require_same(Group& group, const ir::Collective& collective, const ir::Value& x);
  // What each member gave, for an all-to-all of uneven parts.
  static std::vector<ir::Numbers> share_counts(Group& group, const ir::Numbers& counts);

  // The hosts carry one collective at a time. `wait` waits for the latest program that has some.
  void yield_to(std::function<void()> wait);
  void wait_for_hosts();

 private:
  class Negotiation;

  Groups& groups_;
  Mutex mutex_;
  std::function<void()> wait_;
  RecentMap<Hash, std::shared_ptr<const Team>> teams_;
  RecentMap<Hash, std::shared_ptr<SharedHistory>> histories_;
};

}  // namespace tpu::collectives
