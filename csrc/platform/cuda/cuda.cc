#include "platform/cuda/cuda.h"

#include "lower/expand.h"
#include "platform/tpu/attention.h"

namespace tpu::platform {

pjrt::Options Cuda::client_options() {
  // By default the plugin takes most of the GPU's memory, which PyTorch's CUDA backend may need.
  return {{"preallocate", false}};
}

lower::Passes Cuda::passes() const {
  using namespace lower;
  return between_common_passes(
      {long_attention_pass(pallas_, /*for_tpu=*/false),
       paged_attention_pass(pallas_, /*for_tpu=*/false),
       rewriting("expand-packed-products", ir::Op::PackedMatmul, expand_packed_matmul),
       rewriting("expand-ragged-products", ir::Op::RaggedMatmul, expand_ragged_matmul),
       rewriting("expand-long-products", ir::Op::Matmul, expand_long_matmul)});
}

}  // namespace tpu::platform
