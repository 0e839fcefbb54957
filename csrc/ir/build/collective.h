// The ways in which the ranks of a group exchange values.
#pragma once

#include "ir/graph.h"

namespace tpu::ir {

struct Collective {
  // Values are split and joined along their first axis. Permute sends from rank 0 to rank 1.
  enum class Kind : uint8_t { AllReduce, AllGather, ReduceScatter, AllToAll, Permute };

  Kind kind;
  // Add, Mul, Max, Min, And, Or or Xor.
  Op combiner = Op::Add;
  // The id of the group, or 0 if the program is this collective alone; and its number of ranks.
  int64_t group = 0, size = 1;
  // The replicas of the program, group after group. Empty until the program is compiled.
  Dims replicas;

  bool reduces() const { return kind == Kind::AllReduce || kind == Kind::ReduceScatter; }
  Value build(const Value& x) const;
  static Collective of(const Node& node);
};

// The graph, with the replicas that `of_group` gives for the group of each collective.
Graph with_replicas(const Graph& graph, const std::function<Dims(int64_t)>& of_group);

}  // namespace tpu::ir
