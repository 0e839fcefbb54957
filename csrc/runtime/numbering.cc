#include "runtime/numbering.h"

#include "host/settings.h"
#include "platform/platforms.h"

namespace tpu::runtime {

using platform::Placement;

Numbering::Indices Numbering::open_indices() noexcept {
  try {
    const int alone = std::min(platform::Platforms::devices_of_a_lone_process(), kMostDevices);
    const auto rank = Placement::of(settings::text);
    if (!rank) return {alone};
    return {std::clamp(rank->local_size, alone, kMostDevices), rank->local_rank % kMostDevices};
  } catch (const std::exception&) {
    return {};
  }
}

std::optional<Placement> Numbering::placement() {
  const std::scoped_lock lock(mutex_);
  return placed_ ? placed_ : Placement::of(settings::text);
}

void Numbering::settle(Indices indices) {
  settled_ = indices;
  is_settled_ = true;
}

void Numbering::place(const Placement& placement, int current) {
  const Indices before = indices();
  // Autograd may already have made its threads, one for each device that there was then.
  const int own = before.own >= 0                       ? before.own
                  : placement.local_rank < before.count ? placement.local_rank
                                                        : current;
  const std::scoped_lock lock(mutex_);
  placed_ = placement;
  settle({std::clamp(placement.local_size, before.count, kMostDevices), own});
}

}  // namespace tpu::runtime
