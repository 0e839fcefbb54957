#pragma once

#include <map>
#include <string_view>

namespace tpu::cpu_kernels {

// XLA FFI handlers, by the names that csrc/target gives them.
std::map<std::string_view, void*> handlers();

}  // namespace tpu::cpu_kernels
