// What torch.compile runs: a function of tensors, captured once for each layout of its inputs.
#pragma once

#include <ATen/core/ivalue.h>

#include "pjrt/plugin.h"
#include "support/hash.h"
#include "support/recent_map.h"

namespace tpu::device {

// Tensors on the device, numbers and None.
using Operands = std::vector<c10::IValue>;
// Calls ATen ops, and has no other effect. It is given stand-ins for the tensors.
using Body = std::function<Operands(const Operands&)>;

// Tests turn this off, to launch graphs that would join the pending program.
inline std::atomic<bool> small_graphs_join{true};

class CompiledGraph {
 public:
  // A `movable` input is neither written nor returned. If it is only a part of its storage, that
  // part is copied out first, so that the program does not depend on where it lay.
  CompiledGraph(std::vector<bool> movable, pjrt::Options flags);

  // Nothing if the graph has collectives, and the ranks will not run it as one program.
  std::optional<Operands> call(Operands inputs, const Body& body);

 private:
  struct Specialisation;

  std::vector<bool> movable_;
  pjrt::Options flags_;
  Mutex mutex_;
  RecentMap<Hash, std::shared_ptr<const Specialisation>> specialisations_;
};

}  // namespace tpu::device
