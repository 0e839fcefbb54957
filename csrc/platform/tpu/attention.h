// Attention calls a Pallas kernel where one applies, and becomes loops where none does.
#pragma once

#include "lower/pipeline.h"
#include "platform/tpu/pallas.h"

namespace tpu::platform {

lower::Pass long_attention_pass(PallasKernels& kernels, const std::string& chip);
lower::Pass paged_attention_pass(PallasKernels& kernels, const std::string& chip);

}  // namespace tpu::platform
