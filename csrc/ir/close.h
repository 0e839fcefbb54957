#pragma once

#include "ir/buckets.h"
#include "ir/graph.h"

namespace tpu::ir {

// Turns a trace into a closed graph, padded unless `padding` is null.
//
// Parameters: the trace's inputs, then the words of pack_scalars() if there are any.
// Results: the trace's outputs, then one flag for each of its checks if there are any.
// Padded inputs and outputs have their elements first along every axis.
//
// `poison` fills all padding with NaN or extreme integers, so that tests see any that leaks.
Graph close(const Trace& trace, const Padding* padding, bool poison = false);

// All the scalars of one run, followed by the values of its symbols.
std::vector<uint32_t> pack_scalars(const Trace& trace, const Numbers& symbol_values);

}  // namespace tpu::ir
