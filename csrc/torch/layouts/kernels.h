// A sparse or quantized tensor is made of ordinary ones. So an op on it has one of three kernels:
// our own, in terms of ordinary ops; PyTorch's, where that is written in such terms too; or a
// counted run on the host.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace tpu::device::layouts {

// Gives a kernel to each op that has one for `cpu_key` and none for `key`.
void complete(torch::Library& aten, c10::DispatchKey key, c10::DispatchKey cpu_key);
// Uses PyTorch's kernel for `cpu_key` as it is.
void borrow(torch::Library& aten, const char* overload, c10::DispatchKey cpu_key);

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack);
// For the cases that a kernel of our own leaves out.
at::Tensor on_host(const char* op, const char* overload, c10::Stack arguments);
void refuse_nested(const c10::OperatorHandle& op, c10::Stack* stack);

// Gives `out`, of any layout, the sizes and the contents of `result`.
at::Tensor& assign(at::Tensor& out, const at::Tensor& result);

}  // namespace tpu::device::layouts
