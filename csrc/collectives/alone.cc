#include "collectives/alone.h"

#include "ir/build/builder.h"

namespace tpu::collectives {

programs::Recipe recipe_of(ir::Collective collective, const ir::Type& operand, ir::Numbers ranks,
                           ir::Numbers devices) {
  collective.size = std::ssize(ranks);
  for (int64_t i = 0; i < collective.size; ++i) collective.replicas.push_back(i);
  const ir::Value parameter = ir::make(ir::Op::Parameter, operand.dtype, operand.shape);
  const ir::Graph graph{{parameter}, {ir::exchange(collective, parameter)}};
  Hash key = Hash().add("collective").add(static_cast<uint64_t>(operand.dtype));
  add_attributes(key.add_all(operand.shape).add_all(ranks).add_all(devices), collective);
  return {.key = key,
          .graph = [graph]() -> const ir::Graph& { return graph; },
          .ranks = std::move(ranks),
          .devices = std::move(devices)};
}

}  // namespace tpu::collectives
