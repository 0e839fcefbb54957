// Runs what is pending.
#pragma once

#include <cstdint>

#include "host/settings.h"
#include "ir/node.h"

namespace tpu::runtime {

// Launches one program for all that the slots of `device` have pending, and does not wait.
// If that fails, what can still be computed is, the other slots are set aside, and this throws.
void cut(int device);
// Cuts, waits, and throws any error that has not been thrown yet.
void synchronize(int device);
// Whether `device` has nothing left to do. Cuts, so that asking again ends up true.
bool is_idle(int device);

// Makes the next cut compute `value` though no tensor holds it, for the sake of its checks.
void run_unused(int device, ir::Value value);

// Call after recording an op, with no value in hand. Cuts if the mode or the policy says so.
void finish_op(int device, uint32_t op);

EagerMode eager_mode();
void set_eager_mode(EagerMode mode);

}  // namespace tpu::runtime
