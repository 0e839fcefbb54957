#pragma once

#include <map>
#include <span>
#include <string_view>

#include "ir/attributes.h"

namespace tpu::cpu_kernels {

// Does a collective of its group in host memory.
using Carrier = void (*)(const ir::Collective& collective, ir::DType dtype,
                         std::span<const std::byte> operand, std::span<std::byte> result);

// XLA FFI handlers, by the names that platform/cpu/kernel_calls.h gives them.
std::map<std::string_view, void*> handlers(Carrier carrier);

}  // namespace tpu::cpu_kernels
