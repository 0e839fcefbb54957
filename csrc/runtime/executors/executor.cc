#include "runtime/executors/executor.h"

#include "runtime/runtime.h"

namespace tpu::runtime {
namespace {

thread_local constinit Executor* own = nullptr;

}  // namespace

std::vector<const ir::Node*> nodes_at(const shapes::Trace& trace,
                                      const std::vector<int32_t>& positions) {
  std::vector<const ir::Node*> nodes;
  nodes.reserve(positions.size());
  for (const int32_t position : positions) nodes.push_back(&trace[position]);
  return nodes;
}

Executor& Executor::current() {
  if (own != nullptr) return *own;
  Runtime& runtime = Runtime::get();
  return runtime.dry_run.number() != 0 ? runtime.dry_run : runtime.runner;
}

Executor* Executor::install(Executor* executor) { return std::exchange(own, executor); }

ir::Values Executor::key_words(uint64_t key) {
  return {ir::integer_scalar(static_cast<uint32_t>(key), ir::DType::U32),
          ir::integer_scalar(static_cast<int64_t>(key >> 32), ir::DType::U32)};
}

}  // namespace tpu::runtime
