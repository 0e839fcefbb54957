// Reads and writes tensors. Every view of a storage goes through its one slot, so aliasing is
// right by construction.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch/tensor/view_decoder.h"

namespace tpu::device {

// A CPU tensor must have one element, and becomes a run-time scalar.
ir::Value read(const at::Tensor& tensor);
ir::Value read(const at::Tensor& tensor, ir::DType dtype);
// Converts and broadcasts `value` to the tensor.
void write(const at::Tensor& tensor, const ir::Value& value);
at::Tensor to_tensor(const ir::Value& value, c10::DeviceIndex device);
// Has the storage keep its value in the type of `tensor`, if that covers it. It costs a trip
// through the host, and so is for weights that will always be read through this view.
void store_as(const at::Tensor& tensor);

// The elements of storage from the tensor's first to its last, if it has any.
int64_t extent(const at::Tensor& tensor);
// Whether the tensor names each element of its storage exactly once.
bool covers_storage(const at::Tensor& tensor);
// The shape in which such a tensor's value is stored.
ir::Dims stored_shape(const at::Tensor& tensor);

// The same bytes as `count` elements of `dtype`, cut or extended at the end.
ir::Value reinterpret(const ir::Value& value, ir::DType dtype, int64_t count);

}  // namespace tpu::device
