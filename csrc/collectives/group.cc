#include "collectives/group.h"

#include "support/error.h"

namespace tpu::runtime {
namespace {

constexpr int64_t kWorld = 0;

std::mutex registry_mutex;

std::map<int64_t, std::weak_ptr<Group>>& registry() {
  static auto& groups = *new std::map<int64_t, std::weak_ptr<Group>>;
  return groups;
}

}  // namespace

void Group::add(const std::shared_ptr<Group>& group, bool is_world) {
  const std::scoped_lock lock(registry_mutex);
  std::erase_if(registry(), [](const auto& entry) { return entry.second.expired(); });
  registry()[group->id()] = group;
  if (is_world) registry()[kWorld] = group;
}

std::shared_ptr<Group> Group::find(int64_t id) {
  const std::scoped_lock lock(registry_mutex);
  std::shared_ptr<Group> group = registry()[id].lock();
  TPU_REQUIRE(group != nullptr,
              "a fused collective needs its own process group and the default one, "
              "both with the backend tpu_dist, but one of them is not there");
  return group;
}

std::shared_ptr<Group> Group::world() { return find(kWorld); }

int Group::next_launch_id(const ir::Numbers& devices) {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(Hash().add(id_).add_all(devices).add(++launches_[devices]).word() >> 34) +
         1;
}

}  // namespace tpu::runtime
