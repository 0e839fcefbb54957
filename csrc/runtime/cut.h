// Runs what is pending.
#pragma once

#include "runtime/periods.h"
#include "runtime/slot.h"

namespace tpu::runtime {

// Launches all that `recorder` has pending on `device`, and does not wait for it to finish. If that
// fails, what can still be computed is, unless memory ran out. The other slots are set aside, and
// this throws.
void cut(int index, Recorder recorder = current_recorder());
// For the exit: launches the pending checks of all threads, but those that need other ranks.
void cut_checks(int device);
// Cuts, waits, and throws the earliest error that has not been thrown yet.
void synchronize(int device);
// Whether `device` has nothing left to do. Cuts, so that asking again ends up true.
bool is_idle(int device);
// The slot's buffer, or nothing if it is empty. Cuts if it has to.
ir::Value ready_value(Slot& slot);

// Has `value` computed though no tensor holds it, for the sake of its collectives.
void keep(int device, ir::Value value);
// Call after recording an op, with no value in hand. Cuts if the mode or the policy says so.
void finish_op(int device, const RecordedOp& op);
// Leaves what a thread has pending to the others.
void end_recorder(Recorder recorder);

}  // namespace tpu::runtime
