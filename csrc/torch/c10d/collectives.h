// PyTorch's collectives, in terms of the few that StableHLO has.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "collectives/group.h"
#include "ir/build/builder.h"

namespace tpu::distributed {

using Tensors = std::vector<at::Tensor>;

// Under spmd_safe these must record the same graph on every rank, so a rank is a run-time scalar.
class Collectives {
 public:
  Collectives(collectives::Group& group, c10::DeviceIndex device)
      : group_(group), device_(device) {}

  void all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  void reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int64_t root) const;
  void broadcast(const at::Tensor& tensor, int64_t root) const;
  void all_gather(const at::Tensor& output, const at::Tensor& input) const;
  void reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                      const c10d::ReduceOp& op) const;
  void all_to_all(const at::Tensor& output, const at::Tensor& input) const;
  // The tensors of the ranks may differ in size.
  void all_gather(const Tensors& outputs, const at::Tensor& input) const;
  void reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                      const c10d::ReduceOp& op) const;

  // The ranks do different things around these, so they are never fused.
  void gather(const Tensors& outputs, const at::Tensor& input, int64_t root) const;
  void scatter(const at::Tensor& output, const Tensors& inputs, int64_t root) const;
  void all_to_all(const Tensors& outputs, const Tensors& inputs) const;
  void all_to_all(const at::Tensor& output, const at::Tensor& input, const ir::Numbers& received,
                  const ir::Numbers& sent) const;

 private:
  using Kind = ir::Collective::Kind;

  Collectives unfused() const;
  ir::Value run(Kind kind, ir::Value x, ir::Op combiner = ir::Op::Add) const;
  ir::Value run(Kind kind, ir::Value x, const c10d::ReduceOp& op) const;
  ir::Value exchange_rows(const std::function<ir::Value()>& rows, const ir::Numbers& received,
                          const ir::Numbers& sent) const;
  ir::Value is_rank(int64_t rank) const;
  void require_one_each(const Tensors& tensors) const;

  collectives::Group& group_;
  c10::DeviceIndex device_;
  bool may_fuse_ = true;
};

}  // namespace tpu::distributed
