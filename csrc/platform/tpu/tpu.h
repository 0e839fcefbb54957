#pragma once

#include <optional>

#include "platform/placement.h"
#include "platform/platform.h"
#include "platform/tpu/pallas.h"

namespace tpu::platform {

class Tpu final : public Platform {
 public:
  // `chip` is as the plugin names its devices. Kernels are exported for that.
  explicit Tpu(PallasKernels& pallas, std::string chip = "TPU v6 lite")
      : pallas_(pallas), chip_(std::move(chip)) {}

  // Tells libtpu which chips are this process's, before it is loaded. Throws if they are not free.
  static void claim_chips(const std::optional<Placement>& rank);

  static pjrt::Options client_options();
  // If this process may have just one.
  static std::optional<int> only_chip();

  Capabilities capabilities() const override {
    return {.has_interconnect = true, .fuses_collectives = true, .runs_tpu_kernels = true};
  }
  lower::Passes passes() const override;
  Hash fingerprint() const override { return pallas_.fingerprint(); }
  bool has_lost_kernels() const override { return pallas_.has_failed(); }

 private:
  PallasKernels& pallas_;
  std::string chip_;
};

}  // namespace tpu::platform
