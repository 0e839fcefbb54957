#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "collectives/group.h"

namespace tpu::distributed {

// A group whose hosts talk through PyTorch's store and its Gloo backend.
class GlooGroup final : public collectives::Group {
 public:
  // Waits for all members. `ranks` is empty for the world, which also learns where this rank is.
  static std::shared_ptr<GlooGroup> join(const std::string& name, const ir::Numbers& ranks,
                                         c10::intrusive_ptr<c10d::Store> store,
                                         c10::intrusive_ptr<c10d::Backend> gloo);

  GlooGroup(int64_t id, ir::Numbers ranks, bool is_local, c10::intrusive_ptr<c10d::Store> store,
            c10::intrusive_ptr<c10d::Backend> gloo);

  c10d::Backend& gloo() const { return *gloo_; }
  // Tells the other members which device this one uses.
  void announce(int device);

  bool is_local() const override { return is_local_; }
  int64_t device_id(int rank) override;
  std::vector<ir::Numbers> share(const ir::Numbers& numbers) override;
  void carry(const ir::Collective& collective, ir::DType dtype, std::span<const std::byte> operand,
             std::span<std::byte> result) override;

 private:
  bool is_local_;
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  Mutex mutex_;
  std::map<int, int64_t> device_ids_;
};

}  // namespace tpu::distributed
