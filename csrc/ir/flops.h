#pragma once

#include "ir/graph.h"

namespace tpu::ir {

// The floating-point operations of products, convolutions and attention, in every turn of every
// loop. A loop whose length depends on data counts once. `of_call` gives those of a foreign
// function.
double count_flops(const Graph& graph, const std::function<double(int64_t)>& of_call);

}  // namespace tpu::ir
