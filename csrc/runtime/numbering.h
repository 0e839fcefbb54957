#pragma once

#include <optional>

#include "platform/placement.h"
#include "support/locks.h"

namespace tpu::runtime {

inline constexpr int kMostDevices = 64;

// Which indices name a device. Launchers set their variables after a fork, so that follows the
// environment until the runtime starts, and is settled from then on.
class Numbering {
 public:
  struct Indices {
    int count = 1;
    // A rank of a job has one device. So that both `tpu:0` and `tpu:LOCAL_RANK` work, every index
    // below the count stands for this one. It is -1 in a lone process.
    int own = -1;
  };

  // With wrong settings the count is 1, and the first use reports them.
  Indices indices() noexcept {
    return is_settled_.load(std::memory_order_acquire) ? settled_.load(std::memory_order_relaxed)
                                                       : open_indices();
  }
  std::optional<platform::Placement> placement();
  void settle(Indices indices);
  // Makes this process a rank, once the ranks have met. `current` is its current device.
  void place(const platform::Placement& placement, int current);

 private:
  Indices open_indices() noexcept;

  std::atomic<bool> is_settled_{false};
  std::atomic<Indices> settled_{};
  Mutex mutex_;
  std::optional<platform::Placement> placed_;
};

}  // namespace tpu::runtime
