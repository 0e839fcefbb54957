#include "collectives/team.h"

#include <ranges>
#include <set>

#include "support/error.h"

namespace tpu::collectives {
namespace {

using ir::Numbers;

// The world, covered by shifted copies of one group.
struct Tiling {
  Numbers offsets;
  // For each rank, the first member of its copy.
  Numbers first;

  static std::optional<Tiling> by(const Numbers& group, int64_t world_size) {
    Tiling tiling{group, Numbers(world_size, -1)};
    for (int64_t& offset : tiling.offsets) offset -= group[0];
    for (int64_t start = 0; start < world_size; ++start) {
      if (tiling.first[start] >= 0) continue;
      for (const int64_t offset : tiling.offsets) {
        if (offset < 0 || start + offset >= world_size || tiling.first[start + offset] >= 0)
          return std::nullopt;
        tiling.first[start + offset] = start;
      }
    }
    return tiling.first[group[0]] == group[0] ? std::optional(std::move(tiling)) : std::nullopt;
  }

  // The copies that have any of `ranks`, one after another.
  Numbers around(const Numbers& ranks) const {
    std::set<int64_t> starts;
    for (const int64_t rank : ranks) starts.insert(first[rank]);
    Numbers members;
    for (const int64_t start : starts) {
      for (const int64_t offset : offsets) members.push_back(start + offset);
    }
    return members;
  }
};

Numbers heard_from(int64_t rank, const std::vector<Tiling>& tilings) {
  Numbers ranks{rank};
  for (const Tiling& tiling : tilings | std::views::reverse) ranks = tiling.around(ranks);
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

std::optional<Team> Team::of_mesh(const std::vector<Numbers>& groups, int64_t world_size) {
  Team team;
  std::vector<Tiling> tilings;
  for (const Numbers& group : groups) {
    std::optional<Tiling> tiling = Tiling::by(group, world_size);
    if (!tiling) return std::nullopt;
    team.outline.insert(team.outline.end(), tiling->offsets.begin(), tiling->offsets.end());
    tilings.push_back(std::move(*tiling));
  }
  team.ranks = heard_from(groups[0][0], tilings);
  for (const int64_t rank : team.ranks) {
    if (heard_from(rank, tilings) != team.ranks) return std::nullopt;
  }
  for (const Tiling& tiling : tilings) {
    Numbers& places = team.replicas.emplace_back(tiling.around(team.ranks));
    if (places.size() != team.ranks.size()) return std::nullopt;
    for (int64_t& rank : places)
      rank = std::ranges::lower_bound(team.ranks, rank) - team.ranks.begin();
  }
  return team;
}

Numbers Team::replicas_of(const std::vector<Numbers>& group_of_each_rank) {
  Numbers replicas;
  for (const Numbers& ranks : std::set(group_of_each_rank.begin(), group_of_each_rank.end()))
    replicas.insert(replicas.end(), ranks.begin(), ranks.end());
  TPU_REQUIRE(replicas.size() == group_of_each_rank.size(),
              "under spmd_safe, the groups that the ranks use for a collective "
              "must divide the ranks among them, but they are ",
              group_of_each_rank);
  return replicas;
}

}  // namespace tpu::collectives
