#pragma once

#include <optional>

#include "ir/node.h"

namespace tpu::collectives {

// The ranks that run one program together.
struct Team {
  ir::Numbers ranks;
  // For each group that the program uses, its like among the team: group after group, as places in
  // `ranks`.
  std::vector<ir::Numbers> replicas;
  // The distances between the members of each group, which are the same for the whole team.
  ir::Numbers outline;

  // The ranks that `groups` connect to one of their members, if every rank's groups are these
  // shifted, as those of a device mesh are. Nothing unless each of them would have heard from all,
  // once each had talked to its groups in turn.
  static std::optional<Team> of_mesh(const std::vector<ir::Numbers>& groups, int64_t world_size);

  // Throws unless the groups that the ranks use in place of each other divide the ranks.
  static ir::Numbers replicas_of(const std::vector<ir::Numbers>& group_of_each_rank);
};

}  // namespace tpu::collectives
