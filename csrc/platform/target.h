#pragma once

#include <string>

#include "ir/graph.h"
#include "pjrt/plugin.h"

namespace tpu::target {

enum class Platform : uint8_t { Tpu, Cpu, Other };

// What a program is compiled for.
struct Target {
  Platform platform = Platform::Other;
  // Whether the kernels of csrc/cpu_kernels are registered with the plugin.
  bool cpu_kernels = false;

  // `donations` is as ir::pair_donations gives it.
  std::string to_stablehlo(const ir::Graph& graph, const std::vector<int64_t>& donations) const;
  // Without a graph, those that all programs get.
  pjrt::Options compiler_flags(const ir::Graph& graph = {}) const;
};

}  // namespace tpu::target
