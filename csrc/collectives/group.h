// Ranks that exchange values. csrc/torch/c10d implements the talk between their hosts.
#pragma once

#include <atomic>
#include <map>
#include <span>

#include "ir/build/builder.h"
#include "support/locks.h"

namespace tpu::collectives {

class Group {
 public:
  // `ranks` gives each member's rank in the job. `id` is the same on all members, and not 0.
  Group(int64_t id, int rank, ir::Numbers ranks) : id_(id), rank_(rank), ranks_(std::move(ranks)) {}
  virtual ~Group() = default;

  int64_t id() const { return id_; }
  int rank() const { return rank_; }
  int64_t size() const { return std::ssize(ranks_); }
  const ir::Numbers& ranks() const { return ranks_; }

  // Whether the members are threads of this process.
  virtual bool is_local() const = 0;
  // Waits until that member has started its runtime.
  virtual int64_t device_id(int rank) = 0;
  // What each member gave. All give equally many numbers. This never waits for a device.
  virtual std::vector<ir::Numbers> share(const ir::Numbers& numbers) = 0;
  // Takes part in a `share` of the others, and does not wait for them.
  virtual void post(const ir::Numbers& numbers) = 0;
  // Does a collective in host memory.
  virtual void carry(const ir::Collective& collective, ir::DType dtype,
                     std::span<const std::byte> operand, std::span<std::byte> result) = 0;

  // Counts the launches on some devices, which each of their ranks counts alike.
  int next_launch_id(const ir::Numbers& devices);

  // Whether an offer that was declined has stood for this rank's next post; see agreement.h.
  std::atomic<bool> has_posted{false};

 private:
  int64_t id_;
  int rank_;
  ir::Numbers ranks_;
  Mutex mutex_;
  std::map<ir::Numbers, uint64_t> launches_;
};

// The groups of processes, which programs name by id. The world is the group of all ranks.
class Groups {
 public:
  void add(const std::shared_ptr<Group>& group, bool is_world);
  // Both throw if it has been destroyed.
  std::shared_ptr<Group> find(int64_t id);
  std::shared_ptr<Group> world() { return find(kWorld); }
  bool has_world();

 private:
  static constexpr int64_t kWorld = 0;

  Mutex mutex_;
  std::map<int64_t, std::weak_ptr<Group>> groups_;
};

}  // namespace tpu::collectives
