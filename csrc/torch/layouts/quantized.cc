// Tensors of PyTorch's own qint8, quint8 and qint32 are stored, moved and viewed.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_quantized.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>

#include "torch/dispatch/registration.h"
#include "torch/layouts/kernels.h"

namespace tpu::device {
namespace {

using at::Tensor;

// An ordinary tensor in the same memory.
Tensor integers_of(const Tensor& x) {
  const c10::ScalarType type = x.scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(type == c10::kQInt8 || type == c10::kQUInt8 || type == c10::kQInt32,
                              "device \"tpu\" does not support the dtype ", type, " here");
  return at::empty({0}, at::dtype(c10::toUnderlying(type)).device(x.device()))
      .set_(x.storage(), x.storage_offset(), x.sizes(), x.strides());
}

Tensor& copy(Tensor& self, const Tensor& source, bool /*non_blocking*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(self.scalar_type() == source.scalar_type(),
                              "device \"tpu\" does not support copying ", source.scalar_type(),
                              " into ", self.scalar_type());
  integers_of(self).copy_(integers_of(source));
  // The scales of channels are tensors, which must be on the device of their own.
  const Tensor model = at::empty_quantized(source.sizes(), source, self.options());
  at::get_qtensorimpl(self)->set_quantizer_(model.quantizer());
  return self;
}

Tensor clone(const Tensor& self, std::optional<c10::MemoryFormat> format) {
  return at::empty_like(self, {}, format).copy_(self);
}

}  // namespace

void register_quantized(torch::Library& aten) {
  aten.impl("copy_", device::copy);
  aten.impl("clone", device::clone);
  aten.impl("int_repr", [](const Tensor& self) { return integers_of(self).clone(); });
}

}  // namespace tpu::device
