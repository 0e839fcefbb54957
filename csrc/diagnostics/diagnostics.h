#pragma once

#include "diagnostics/metrics.h"
#include "diagnostics/reports.h"
#include "diagnostics/timeline.h"

namespace tpu::diagnostics {

// All that the runtime tells about itself. Any thread may use any of it.
struct Diagnostics {
  Metrics metrics;
  Reports reports;
  Timeline timeline{reports};
  // For tests: whether the IR is verified before and after each pass.
  std::atomic<bool> verifies_passes{false};
};

}  // namespace tpu::diagnostics
