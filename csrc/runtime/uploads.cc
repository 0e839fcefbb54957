#include "runtime/uploads.h"

#include "host/machine.h"

namespace tpu::runtime {
namespace {

constexpr int64_t kMostBytes = 256 << 20;
// To copy this much once more costs little.
constexpr int64_t kAlwaysWaitingBytes = 1 << 20;

Hash key_of(ir::DType dtype, const ir::Dims& shape) {
  return Hash().add(static_cast<uint64_t>(dtype)).add_all(shape);
}

}  // namespace

bool Uploads::should_wait(ir::DType dtype, const ir::Dims& shape) {
  const int64_t bytes = ir::product(shape) * width(dtype);
  // Padding never applies to a size of 1.
  if (ir::product(shape) <= 1 || bytes > kMostBytes / 2) return false;
  if (bytes <= kAlwaysWaitingBytes) return true;
  const std::scoped_lock lock(mutex_);
  const bool* is_used_as_is = used_as_is_.find(key_of(dtype, shape));
  return is_used_as_is == nullptr || !*is_used_as_is;
}

void Uploads::add(const AllocationPtr& allocation) {
  if (allocation->bytes() <= kSmallBytes) return;
  std::vector<AllocationPtr> alive;
  std::unique_lock lock(mutex_);
  waiting_.push_back(allocation);
  bytes_ += allocation->bytes();
  if (bytes_ <= kMostBytes) return;
  for (const auto& each : std::exchange(waiting_, {})) {
    if (AllocationPtr still = each.lock(); still && still->elements())
      alive.push_back(std::move(still));
  }
  // Leaves some room, so that the list is not walked again at once.
  for (bytes_ = 0; !alive.empty() && bytes_ + alive.back()->bytes() <= kMostBytes / 8 * 7;
       alive.pop_back()) {
    waiting_.push_front(alive.back());
    bytes_ += alive.back()->bytes();
  }
  lock.unlock();
  for (const AllocationPtr& oldest : alive) oldest->buffer();
}

void Uploads::note_sent_as_is(ir::DType dtype, const ir::Dims& shape) {
  note(dtype, shape, true);
  // A model's first program sends all its weights that wait. The heap would keep their room.
  constexpr int64_t kMostFreedBytes = 32 << 20;
  const int64_t bytes = ir::product(shape) * width(dtype);
  if (bytes > kAlwaysWaitingBytes) freed_bytes_ += bytes;
  if (freed_bytes_ < kMostFreedBytes) return;
  freed_bytes_ = 0;
  host::release_free_heap();
}

void Uploads::note_padded(ir::DType dtype, const ir::Dims& shape) { note(dtype, shape, false); }

void Uploads::note(ir::DType dtype, const ir::Dims& shape, bool is_used_as_is) {
  if (ir::product(shape) * width(dtype) <= kAlwaysWaitingBytes) return;
  bool evicted = false;
  const std::scoped_lock lock(mutex_);
  used_as_is_.find_or_add(key_of(dtype, shape), evicted) = is_used_as_is;
}

}  // namespace tpu::runtime
