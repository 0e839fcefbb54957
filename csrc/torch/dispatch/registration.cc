#include "torch/dispatch/registration.h"

#include <torch/library.h>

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
  refuse_conversions(aten);
  register_fallback(library("_", c10::DispatchKey::PrivateUse1));
  register_sparse(library("aten", c10::DispatchKey::SparsePrivateUse1),
                  library("_", c10::DispatchKey::SparsePrivateUse1));
  register_autocast(library("aten", c10::DispatchKey::AutocastPrivateUse1),
                    library("_", c10::DispatchKey::AutocastPrivateUse1));
}

void refuse_other_layouts() {
  for (const auto key :
       {c10::DispatchKey::SparseCsrPrivateUse1, c10::DispatchKey::QuantizedPrivateUse1,
        c10::DispatchKey::NestedTensorPrivateUse1}) {
    register_refusal(library("_", key));
  }
}

}  // namespace tpu::device
