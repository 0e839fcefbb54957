// On a device, only a program can change a buffer's padding, and each size would need its own.
// Uploads come in every size. So one of a shape that has never been used as it is waits on the host
// until a program says how it wants it, and is then sent once. It counts as the device's memory.
#pragma once

#include "runtime/buffer.h"
#include "support/recent_map.h"

namespace tpu::runtime {

class Uploads {
 public:
  // Up to here, the elements stay on the host for as long as the tensor has them.
  static constexpr int64_t kSmallBytes = 16 << 10;

  bool should_wait(ir::DType dtype, const ir::Dims& shape);
  // Notes one that waits. If too much does, this sends the oldest.
  void add(const AllocationPtr& allocation);

  void note_sent_as_is(ir::DType dtype, const ir::Dims& shape);
  void note_padded(ir::DType dtype, const ir::Dims& shape);

 private:
  static constexpr size_t kMostShapes = 1024;

  void note(ir::DType dtype, const ir::Dims& shape, bool is_used_as_is);

  Mutex mutex_;
  RecentMap<Hash, bool> used_as_is_{kMostShapes};
  // Some of these may have been sent or freed since, so the sum of their bytes is an upper bound.
  std::deque<std::weak_ptr<const Allocation>> waiting_;
  int64_t bytes_ = 0;
  std::atomic<int64_t> freed_bytes_{0};
};

}  // namespace tpu::runtime
