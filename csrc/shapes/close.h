#pragma once

#include "ir/graph.h"
#include "shapes/buckets.h"

namespace tpu::shapes {

// Turns a trace into a closed graph, padded unless `padding` is null.
//
// Parameters: the trace's inputs, then one vector, unless it is empty, of the words of
// pack_scalars() and the values of the symbols. Results: the trace's outputs, then one flag for
// each of its checks if there are any. Padded inputs and outputs have their elements first along
// every axis. Its nodes are made in the order in which the trace's were.
//
// `poison` fills all padding with NaN or extreme integers, so that tests see any that leaks.
ir::Graph close(const Trace& trace, const Padding* padding, bool poison = false);

int64_t count_words(const Trace& trace);
// Asks for the late ones, which may wait.
std::vector<uint32_t> pack_scalars(const Trace& trace);

}  // namespace tpu::shapes
