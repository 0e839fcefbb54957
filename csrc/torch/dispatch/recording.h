#pragma once

#include <c10/core/Device.h>

#include "runtime/recorder.h"

namespace tpu::device {

// Ends the recording of one op; `op` tells it from other ops. May cut the graph.
void finish_op(c10::DeviceIndex device, uint32_t op);
// The same after recording a runtime::Fragment, which counts as several ops.
void finish_fragment(c10::DeviceIndex device, int32_t nodes);

// The thread for which this one records: itself, or in a backward pass the one whose graph that is.
runtime::Recorder identify_recorder();

// Launches what `recorder` has pending on every device. Does nothing if the runtime has not
// started.
void cut_all(runtime::Recorder recorder);

// While one lives, a backward pass runs on the thread that asks for it. Recording needs no thread
// for each device, and once those exist, autograd refuses to work in the children of a fork. So
// unless the runtime has started before the first pass, they are never made.
class BackwardOnThisThread {
 public:
  BackwardOnThisThread();
  BackwardOnThisThread(const BackwardOnThisThread&) = delete;
  BackwardOnThisThread& operator=(const BackwardOnThisThread&) = delete;
  ~BackwardOnThisThread();

 private:
  bool was_enabled_;
};

// Autograd's threads let go of a backward pass after its caller has gone on, and need Python's lock
// for that. If Python has begun to exit by then, the process aborts. Call this without the lock.
void wait_for_autograd_threads();

}  // namespace tpu::device
