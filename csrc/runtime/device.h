#pragma once

#include "diagnostics/memory_use.h"
#include "runtime/cut_policy.h"
#include "runtime/errors/flags.h"
#include "runtime/launch.h"
#include "runtime/launcher.h"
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
  Launcher launcher;
  // What has been launched, and may be running.
  LaunchQueue queue;
  // The hosts carry one collective at a time, and the plugin might run two blocks at once. So each
  // block that has some takes this as a last argument, and gives the next as a last result.
  std::atomic<std::shared_ptr<pjrt::Buffer>> turn;
  diagnostics::MemoryUse memory;
};

}  // namespace tpu::runtime
