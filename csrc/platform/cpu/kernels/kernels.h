#pragma once

#include <map>
#include <span>
#include <string_view>

#include "ir/attributes.h"

namespace tpu::cpu_kernels {

// Does a collective of its group in host memory.
using Carrier = void (*)(const ir::Collective& collective, ir::DType dtype,
                         std::span<const std::byte> operand, std::span<std::byte> result);

struct Operand {
  void* data;
  ir::Dims shape;
};
// Computes a Linalg, as platform::CpuKernel::Lapack says.
using Lapack = void (*)(const ir::attr::Linalg& form, ir::DType dtype,
                        std::span<const Operand> operands, const Operand& result);

// XLA FFI handlers, by the names that platform/cpu/kernel_calls.h gives them.
std::map<std::string_view, void*> handlers(Carrier carrier, Lapack lapack);

}  // namespace tpu::cpu_kernels
