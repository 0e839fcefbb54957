#pragma once

#include "runtime/launch.h"
#include "shapes/trace.h"

namespace tpu::runtime {

// The checks that each output depends on: this launch's, and those that its `inputs` still wait
// for.
std::vector<PendingChecks> checks_of_outputs(const shapes::Trace& trace,
                                             const std::vector<const ir::Node*>& inputs,
                                             const LaunchPtr& launch);

}  // namespace tpu::runtime
