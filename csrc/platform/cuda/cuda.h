#pragma once

#include "platform/platform.h"
#include "platform/tpu/flash.h"

namespace tpu::platform {

// It needs nothing but plain StableHLO, so it serves for plugins that we do not know too.
class Cuda final : public Platform {
 public:
  explicit Cuda(FlashKernels& flash) : flash_(flash) {}

  static pjrt::Options client_options();
  lower::Passes passes() const override;

 private:
  FlashKernels& flash_;
};

}  // namespace tpu::platform
