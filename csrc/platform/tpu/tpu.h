#pragma once

#include <optional>

#include "platform/placement.h"
#include "platform/platform.h"
#include "platform/tpu/pallas.h"

namespace tpu::platform {

class Tpu final : public Platform {
 public:
  explicit Tpu(PallasKernels& pallas) : pallas_(pallas) {}

  // Tells libtpu which chips are this process's, before it is loaded. Throws if they are not free.
  static void claim_chips(const std::optional<Placement>& rank);

  Capabilities capabilities() const override {
    return {.has_interconnect = true, .fuses_collectives = true, .runs_tpu_kernels = true};
  }
  lower::Passes passes() const override;
  Hash fingerprint() const override { return pallas_.fingerprint(); }

 private:
  PallasKernels& pallas_;
};

}  // namespace tpu::platform
