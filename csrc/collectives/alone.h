#pragma once

#include "programs/program.h"

namespace tpu::collectives {

// The program that is one collective and nothing else. `ranks` and `devices` are those of its
// replicas.
programs::Recipe recipe_of(ir::Collective collective, const ir::Type& operand, ir::Numbers ranks,
                           ir::Numbers devices);

}  // namespace tpu::collectives
