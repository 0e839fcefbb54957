#include "collectives/group.h"

#include "support/error.h"

namespace tpu::collectives {

void Groups::add(const std::shared_ptr<Group>& group, bool is_world) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
  groups_[group->id()] = group;
  if (is_world) groups_[kWorld] = group;
}

std::shared_ptr<Group> Groups::find(int64_t id) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Group> group = groups_[id].lock();
  TPU_REQUIRE(group != nullptr,
              "a fused collective needs its own process group and the default one, "
              "both with the backend tpu_dist, but one of them is not there");
  return group;
}

bool Groups::has_world() {
  const std::scoped_lock lock(mutex_);
  return !groups_[kWorld].expired();
}

int Group::next_launch_id(const ir::Numbers& devices) {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(Hash().add(id_).add_all(devices).add(++launches_[devices]).word() >> 34) +
         1;
}

}  // namespace tpu::collectives
