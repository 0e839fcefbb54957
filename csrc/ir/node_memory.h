// A model step builds thousands of nodes, walks them and frees them all at once. Laid out in the
// order of their making, they stream through the cache, and leave malloc's lists alone.
#pragma once

namespace tpu::ir {

// Room for a Node that will not outlive those made around it by much. Any thread may give it back.
void* take_node_memory();
void give_node_memory(void* memory) noexcept;

}  // namespace tpu::ir
