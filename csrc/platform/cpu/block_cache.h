// XLA:CPU takes each program's scratch space and results from malloc, which gives large blocks back
// to the kernel at once. Faulting their pages in again would be a quarter of a training step, and
// PJRT has no option for an allocator. So the plugin's own calls are pointed at a cache; the rest
// of the process keeps malloc as it is.
#pragma once

#include <string>

namespace tpu::platform {

// `plugin` is the path of a loaded library. Does nothing if its calls cannot be redirected.
void cache_large_blocks_of(const std::string& plugin);
void release_cached_blocks();

}  // namespace tpu::platform
