// Activation checkpointing computes a part of the forward pass again during the backward pass. In
// one program, XLA would merge the two computations or run them together, and save no memory. So
// what a recomputation reads from before it is made to wait for the latest gradient.
#pragma once

#include <c10/core/Storage.h>

#include "ir/node.h"

namespace tpu::device {

// Both do nothing outside a backward pass.
void note_write(const c10::Storage& storage);
ir::Value hold_back_if_recomputing(const c10::Storage& storage, ir::Value contents);

}  // namespace tpu::device
