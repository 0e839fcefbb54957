#pragma once

#include <c10/core/Device.h>

namespace tpu::device {

// Ends the recording of one op; `op` tells it from other ops. May cut the graph.
void finish_op(c10::DeviceIndex device, uint32_t op);

// Launches what every device has pending. Does nothing if the runtime has not started.
void cut_all();

}  // namespace tpu::device
