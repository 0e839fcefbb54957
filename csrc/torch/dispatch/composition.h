// For kernels that stand above autograd, in place of an op that PyTorch composes of others.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace tpu::device {

// Whether nothing but the device and reverse-mode autograd needs to see the ops on `x`.
inline bool is_plain(const at::Tensor& x) {
  return x.defined() && x.is_privateuseone() && x.layout() == c10::kStrided &&
         !at::isTensorSubclassLike(x) && !x.is_neg() && !x._is_zerotensor() &&
         !x._fw_grad(0).defined();
}

// Runs PyTorch's composition. Tracers have another in Python, and the meta device's key leads to
// whichever applies.
inline void compose(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::DispatchKeySet python = c10::impl::tls_local_dispatch_key_set().included_ &
                                     c10::DispatchKeySet(c10::DispatchKey::PythonDispatcher);
  op.redispatchBoxed(python.add(c10::DispatchKey::AutogradMeta), stack);
}

}  // namespace tpu::device
