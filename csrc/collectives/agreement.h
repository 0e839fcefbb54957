// Checks that the ranks are about to do the same, so that a mismatch is an error and not a hang.
#pragma once

#include "collectives/group.h"
#include "programs/selector.h"
#include "runtime/launch.h"

namespace tpu::runtime {

// For a trace with collectives, the one program that all ranks of the job then run. Sizes are
// exact, and offsets that differ between ranks become run-time inputs. Needs the launch lock.
Selection choose_in_lockstep(const shapes::Trace& trace, std::vector<bool> donatable,
                             const pjrt::Options& flags);

// On the CPU platform such a program talks through the hosts, which must be left to it.
void note_lockstep_launch(const LaunchPtr& launch);
void wait_for_lockstep_launch();

// What each member gave, for an all-to-all of uneven parts.
std::vector<ir::Numbers> share_counts(Group& group, const ir::Numbers& counts);

void require_same_collective(Group& group, const ir::Collective& collective, const ir::Value& x);

}  // namespace tpu::runtime
