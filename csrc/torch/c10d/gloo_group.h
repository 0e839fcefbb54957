#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "collectives/group.h"

namespace tpu::distributed {

// Data may be under way inside a program, so what the hosts tell each other has its own
// connections.
struct Connections {
  c10::intrusive_ptr<c10d::Backend> data, talk;
};

// A group whose hosts talk through PyTorch's store and its Gloo backend.
class GlooGroup final : public collectives::Group {
 public:
  // Waits for all members. `ranks` is empty for the world, which also learns where this rank is.
  static std::shared_ptr<GlooGroup> join(const std::string& name, const ir::Numbers& ranks,
                                         c10::intrusive_ptr<c10d::Store> store,
                                         Connections connections);

  GlooGroup(int64_t id, ir::Numbers ranks, bool is_local, c10::intrusive_ptr<c10d::Store> store,
            Connections gloo);

  c10d::Backend& gloo() const { return *gloo_.data; }
  void set_timeout(std::chrono::milliseconds timeout);
  // Tells the other members which device this one uses.
  void announce(int device);

  bool is_local() const override { return is_local_; }
  int64_t device_id(int rank) override;
  std::vector<ir::Numbers> share(const ir::Numbers& numbers) override;
  void post(const ir::Numbers& numbers) override;
  void carry(const ir::Collective& collective, ir::DType dtype, std::span<const std::byte> operand,
             std::span<std::byte> result) override;

 private:
  bool is_local_;
  c10::intrusive_ptr<c10d::Store> store_;
  Connections gloo_;
  Mutex mutex_;
  std::map<int, int64_t> device_ids_;
};

}  // namespace tpu::distributed
