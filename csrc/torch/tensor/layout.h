#pragma once

#include <ATen/core/Tensor.h>

#include "torch/tensor/allocator.h"

namespace tpu::device {

inline c10::Storage new_storage(size_t bytes, c10::DeviceIndex device) {
  return empty({static_cast<int64_t>(bytes)}, c10::kByte, device).storage();
}

// All of a tensor but its storage.
struct Layout {
  c10::ScalarType type;
  c10::DimVector sizes, strides;
  int64_t offset;
  bool is_conj, is_neg;

  explicit Layout(const at::Tensor& x)
      : type(x.scalar_type()),
        sizes(x.sizes()),
        strides(x.strides()),
        offset(x.storage_offset()),
        is_conj(x.is_conj()),
        is_neg(x.is_neg()) {}

  at::Tensor over(c10::Storage storage) const {
    const at::Tensor x = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
        c10::scalarTypeToTypeMeta(type));
    x.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    if (is_conj) x._set_conj(true);
    if (is_neg) x._set_neg(true);
    return x;
  }
};

}  // namespace tpu::device
