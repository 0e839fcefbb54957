// A model step builds thousands of nodes, walks them and frees them all at once. Laid out in the
// order of their making, they stream through the cache, and leave malloc's lists alone.
#pragma once

#include "ir/node.h"

namespace tpu::ir {

// Room for a Node that will not outlive those made around it by much. Any thread may give it back.
void* take_node_memory();
void give_node_memory(void* memory) noexcept;

inline void prefetch(const Node* node) {
  for (size_t line = 0; line < sizeof(Node); line += 64)
    __builtin_prefetch(reinterpret_cast<const std::byte*>(node) + line);
}

// For a walk towards the operands, which mostly lie just before their users.
inline void prefetch_earlier(const Node* node) {
  constexpr size_t kDistance = 8 * sizeof(Node);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the chunk.
  prefetch(reinterpret_cast<const Node*>(reinterpret_cast<uintptr_t>(node) - kDistance));
}

}  // namespace tpu::ir
