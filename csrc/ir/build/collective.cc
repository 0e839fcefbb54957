#include "ir/build/collective.h"

#include "support/error.h"

namespace tpu::ir {

Value Collective::build(const Value& x) const {
  Dims shape = x.shape();
  const bool splits = kind == Kind::ReduceScatter || kind == Kind::AllToAll;
  TPU_REQUIRE(x.rank() > 0 && (!splits || shape[0] % size == 0), "a tensor of sizes ", shape,
              " cannot be divided among ", size, " ranks");
  if (kind == Kind::AllGather) shape[0] *= size;
  if (kind == Kind::ReduceScatter) shape[0] /= size;
  Dims attributes{static_cast<int64_t>(kind), static_cast<int64_t>(combiner), group, size};
  attributes.append(replicas);
  return make(Op::Collective, x.dtype(), std::move(shape), {x}, std::move(attributes));
}

Collective Collective::of(const Node& node) {
  const Dims& attributes = node.attributes;
  return {static_cast<Kind>(attributes[0]), static_cast<Op>(attributes[1]), attributes[2],
          attributes[3], attributes.slice(4, attributes.size())};
}

Graph with_replicas(const Graph& graph, const std::function<Dims(int64_t)>& of_group) {
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    if (node.op != Op::Collective) return Value();
    Collective collective = Collective::of(node);
    collective.replicas = of_group(collective.group);
    return collective.build(operands[0]);
  });
}

}  // namespace tpu::ir
