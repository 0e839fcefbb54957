#pragma once

#include <optional>

#include "platform/placement.h"
#include "platform/platform.h"
#include "platform/tpu/flash.h"

namespace tpu::platform {

class Tpu final : public Platform {
 public:
  explicit Tpu(FlashKernels& flash) : flash_(flash) {}

  // Tells libtpu which chips are this process's, before it is loaded. Throws if they are not free.
  static void claim_chips(const std::optional<Placement>& rank);

  Capabilities capabilities() const override {
    return {.has_interconnect = true, .fuses_collectives = true, .runs_tpu_kernels = true};
  }
  lower::Passes passes() const override;
  Hash fingerprint() const override { return flash_.fingerprint(); }

 private:
  FlashKernels& flash_;
};

}  // namespace tpu::platform
