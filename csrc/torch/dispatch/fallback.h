#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tpu::device {

// Counts an op that is about to run on the host, and warns once. Throws if that is forbidden.
void announce_fallback(const c10::OperatorHandle& op);

}  // namespace tpu::device
