#pragma once

#include <cstdint>
#include <functional>

namespace tpu::cpu_kernels {

int64_t thread_count();

// Runs task(0) to task(count - 1) on this thread and any idle workers.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace tpu::cpu_kernels
