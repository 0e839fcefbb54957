// Attention calls a Pallas kernel where one applies, and becomes loops where none does.
#pragma once

#include "lower/pipeline.h"
#include "platform/tpu/pallas.h"

namespace tpu::platform {

lower::Pass long_attention_pass(PallasKernels& kernels, bool for_tpu);
lower::Pass paged_attention_pass(PallasKernels& kernels, bool for_tpu);

}  // namespace tpu::platform
