#pragma once

#include <cstdint>
#include <functional>

namespace tpu::cpu_kernels {

int64_t thread_count();

// Runs task(0) to task(count - 1) on this thread and the pool's. Within a task it is a loop.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task,
                  bool worth_sharing = true);

}  // namespace tpu::cpu_kernels
