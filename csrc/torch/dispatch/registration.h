// Nothing is registered with PyTorch until register_backend(), so loading the library is harmless.
#pragma once

namespace torch {
class Library;
}

namespace tpu::device {

void register_backend();
// Each layout costs a pass over every operator, so this waits until the device is first named.
void register_other_layouts();

void register_guard();
void register_allocators();
void register_hooks();
void register_profiler();
void register_tensor_ops(torch::Library& aten);
void register_copy_ops(torch::Library& aten);
void register_lowerings(torch::Library& aten);
void register_recurrent_layers(torch::Library& aten);
void register_packed_sequences(torch::Library& aten, torch::Library& autograd);
void register_attention(torch::Library& aten, torch::Library& autograd);
void register_fallback(torch::Library& all);
void register_conversions(torch::Library& aten);
void register_sparse(torch::Library& coo, torch::Library& compressed);
void register_sparse_products(torch::Library& coo, torch::Library& compressed);
void register_quantized(torch::Library& aten);
void register_autocast(torch::Library& aten, torch::Library& all);

}  // namespace tpu::device
