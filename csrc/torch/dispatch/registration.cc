#include "torch/dispatch/registration.h"

#include <torch/library.h>

#include "torch/layouts/kernels.h"

namespace tpu::device {
namespace {

// Destroying a library would unregister its kernels while tensors still exist.
torch::Library& library(const char* name, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

}  // namespace

void register_backend() {
  register_guard();
  register_allocators();
  register_hooks();
  register_profiler();

  torch::Library& aten = library("aten", c10::DispatchKey::PrivateUse1);
  register_tensor_ops(aten);
  register_copy_ops(aten);
  register_lowerings(aten);
  torch::Library& autograd = library("aten", c10::DispatchKey::AutogradPrivateUse1);
  // Inference mode skips autograd's key.
  register_recurrent_layers(aten);
  register_recurrent_layers(autograd);
  register_packed_sequences(aten, autograd);
  register_attention(aten, autograd);
  register_conversions(aten);
  register_fallback(library("_", c10::DispatchKey::PrivateUse1));
  register_autocast(library("aten", c10::DispatchKey::AutocastPrivateUse1),
                    library("_", c10::DispatchKey::AutocastPrivateUse1));
}

void register_other_layouts() {
  using enum c10::DispatchKey;
  torch::Library &coo = library("aten", SparsePrivateUse1),
                 &compressed = library("aten", SparseCsrPrivateUse1),
                 &quantized = library("aten", QuantizedPrivateUse1);
  register_sparse(coo, compressed);
  register_sparse_products(coo, compressed);
  register_quantized(quantized);
  layouts::complete(coo, SparsePrivateUse1, SparseCPU);
  layouts::complete(compressed, SparseCsrPrivateUse1, SparseCsrCPU);
  layouts::complete(quantized, QuantizedPrivateUse1, QuantizedCPU);
  for (const auto key : {SparsePrivateUse1, SparseCsrPrivateUse1, QuantizedPrivateUse1})
    library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<layouts::run_on_host>());
  library("_", NestedTensorPrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<layouts::refuse_nested>());
}

}  // namespace tpu::device
