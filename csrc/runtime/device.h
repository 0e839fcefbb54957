#pragma once

#include "diagnostics/memory_use.h"
#include "runtime/cut_policy.h"
#include "runtime/errors/flags.h"
#include "runtime/launch.h"
#include "runtime/slot.h"
#include "runtime/uploads.h"

namespace tpu::runtime {

// The state of one device. Devices share no lock.
struct Device {
  Device(int index, diagnostics::Timeline& timeline)
      : index(index), cut_policy(index, timeline), flags(index) {}

  const int index;
  // What has been recorded, and is yet to be launched.
  PendingSlots pending;
  CutPolicy cut_policy;
  Uploads uploads;
  Flags flags;
  // What has been launched, and may be running.
  LaunchQueue queue;
  diagnostics::MemoryUse memory;
};

}  // namespace tpu::runtime
