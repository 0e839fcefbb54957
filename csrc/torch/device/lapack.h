#pragma once

#include "platform/cpu/kernels/kernels.h"

namespace tpu::device {

// A cpu_kernels::Lapack that uses the library inside torch. It is called from within programs.
void call_lapack(const ir::attr::Linalg& form, ir::DType dtype,
                 std::span<const cpu_kernels::Operand> operands,
                 const cpu_kernels::Operand& result);

}  // namespace tpu::device
