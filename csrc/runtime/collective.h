// Runs collectives.
//
// XLA merges and reorders the collectives of one program, so ranks whose programs differ could
// deadlock. Each collective is therefore a program of its own, unless the ranks have agreed on a
// program; see collectives/agreement.h.
#pragma once

#include "collectives/group.h"
#include "programs/selector.h"

namespace tpu::runtime {

// Whether the plugin connects the devices of `group`. If not, the hosts carry its collectives.
bool has_interconnect(const collectives::Group& group);

// Whether collectives join the pending graph now. Some platforms cannot run them there.
bool fusing();

// Whether a compiled graph may capture its collectives: to run them so, or else to offer that.
bool may_capture_collectives();
// The program on which the ranks agree, for a trace with collectives. Nothing if they had not
// promised to, and do not. A replay is not padded, since its sizes never change.
std::optional<programs::Selection> agree(const shapes::Trace& trace,
                                         const std::vector<bool>& donatable,
                                         const pjrt::Options& flags, bool is_promised,
                                         bool is_replay = false);

// `x` should be the only reference in hand, so that the cut can donate.
ir::Value run_alone(int index, collectives::Group& group, const ir::Collective& collective,
                    ir::Value x);
ir::Value record_collective(int device, const collectives::Group& group, ir::Collective collective,
                            const ir::Value& x);

// Between two ranks that have an interconnect. The receiver passes any value of the same type.
ir::Value transfer(int device, collectives::Group& group, int source, int target, ir::Value x);
// With TORCH_TPU_VERIFY, compiles what `transfer` would run.
void verify_transfer(const collectives::Group& group, int source, int target, ir::DType dtype,
                     int64_t count);

}  // namespace tpu::runtime
