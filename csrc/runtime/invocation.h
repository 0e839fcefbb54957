#pragma once

#include "host/interrupt.h"
#include "programs/selector.h"
#include "runtime/buffer.h"

namespace tpu::runtime {

std::vector<const ir::Node*> nodes_at(const shapes::Trace& trace,
                                      const std::vector<int32_t>& positions);

// One launch of a trace, in two steps. Both need the launch lock.
class Invocation {
 public:
  // May compile and wait, so other threads must be free to record. `inputs` hold the buffers for
  // the trace's inputs, and `scalars` the words of its scalars.
  Invocation(int device, const shapes::Trace& trace, const std::vector<const ir::Node*>& inputs,
             const std::vector<bool>& donatable, std::vector<uint32_t> scalars,
             const pjrt::Options& flags = {});

  // Gives the outputs. The slots must be locked, so that what is donatable stays so.
  std::vector<ir::Value> launch(const std::vector<bool>& donatable);

 private:
  std::vector<PendingChecks> checks_of_outputs(const LaunchPtr& launch) const;

  // The other ranks would not agree on a program a second time.
  Interruptibility interruptibility_;
  int device_;
  const shapes::Trace& trace_;
  const std::vector<const ir::Node*>& inputs_;
  Selection choice_;
  // One buffer may be two inputs with different padding, and then is replaced for the second.
  std::vector<std::shared_ptr<const Allocation>> allocations_;
  std::vector<PJRT_Buffer*> arguments_;
  pjrt::Buffer scalars_;
};

}  // namespace tpu::runtime
