#pragma once

#include "ir/graph.h"

namespace tpu::ir {

// The floating-point operations of products, convolutions, attention and foreign functions, in
// every turn of every loop. A loop whose length depends on data counts once.
double count_flops(const Graph& graph);

}  // namespace tpu::ir
