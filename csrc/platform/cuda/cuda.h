#pragma once

#include "platform/platform.h"
#include "platform/tpu/pallas.h"

namespace tpu::platform {

// It needs nothing but plain StableHLO, so it serves for plugins that we do not know too.
class Cuda final : public Platform {
 public:
  explicit Cuda(PallasKernels& pallas) : pallas_(pallas) {}

  static pjrt::Options client_options();
  lower::Passes passes() const override;

 private:
  PallasKernels& pallas_;
};

}  // namespace tpu::platform
