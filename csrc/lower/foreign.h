// Functions that arrive as StableHLO text, such as the Pallas kernels that JAX exports.
#pragma once

#include <string>

#include "ir/graph.h"

namespace tpu::target {

// Each text defines the function foreign_symbol(id), and any helpers, whose names begin with it.
struct Foreign {
  std::string for_tpu;
  // With its kernels interpreted. Empty on a TPU, where nothing else is compiled for.
  std::string portable;
  double flops = 0;
};

std::string foreign_symbol(int64_t id);
// `id` must be a hash of the texts, since it stands for them in the keys of programs.
void define_foreign(int64_t id, Foreign function);
double foreign_flops(int64_t id);
// The text of all that `graph` calls.
std::string foreign_functions(const ir::Graph& graph, bool for_tpu);

}  // namespace tpu::target
