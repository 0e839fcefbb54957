#include "diagnostics/memory_use.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace tpu::diagnostics {
namespace {

void grow(MemoryUse::Amount& amount, int64_t by) {
  amount.current += by;
  amount.allocated += by;
  amount.peak = std::max(amount.peak, amount.current);
}

void shrink(MemoryUse::Amount& amount, int64_t by) {
  amount.current -= by;
  amount.freed += by;
}

MemoryUse::Record record_of(const MemoryUse::Buffer& buffer, bool is_freed) {
  using namespace std::chrono;
  return {.address = buffer.address,
          .bytes = buffer.bytes,
          .dtype = buffer.dtype,
          .shape = {buffer.shape.begin(), buffer.shape.end()},
          .origin = buffer.origin,
          .is_freed = is_freed,
          .time = duration_cast<microseconds>(system_clock::now().time_since_epoch()).count()};
}

}  // namespace

void MemoryUse::allocate(Buffer& buffer) {
  const std::scoped_lock lock(mutex_);
  buffer.address = std::exchange(next_address_, next_address_ + buffer.bytes + 1);
  note(buffer, /*is_freed=*/false);
  buffer.previous = std::exchange(newest_, &buffer);
  if (buffer.previous != nullptr) buffer.previous->next = &buffer;
  grow(use_.bytes, buffer.bytes);
  grow(use_.buffers, 1);
}

void MemoryUse::free(Buffer& buffer) {
  const std::scoped_lock lock(mutex_);
  (buffer.next != nullptr ? buffer.next->previous : newest_) = buffer.previous;
  if (buffer.previous != nullptr) buffer.previous->next = buffer.next;
  shrink(use_.bytes, buffer.bytes);
  shrink(use_.buffers, 1);
  note(buffer, /*is_freed=*/true);
}

void MemoryUse::note(const Buffer& buffer, bool is_freed) {
  if (history_length_ == 0) return;
  while (history_.size() >= history_length_) history_.pop_front();
  history_.push_back(record_of(buffer, is_freed));
}

std::vector<MemoryUse::Record> MemoryUse::live_buffers() {
  std::vector<Record> records;
  const std::scoped_lock lock(mutex_);
  for (const Buffer* buffer = newest_; buffer != nullptr; buffer = buffer->previous)
    records.push_back(record_of(*buffer, /*is_freed=*/false));
  return records;
}

void MemoryUse::keep_history(size_t length, bool clears) {
  const std::scoped_lock lock(mutex_);
  history_length_ = length;
  if (clears) history_.clear();
}

std::vector<MemoryUse::Record> MemoryUse::history() {
  const std::scoped_lock lock(mutex_);
  return {history_.begin(), history_.end()};
}

void MemoryUse::borrow(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  use_.bytes.peak = std::max(use_.bytes.peak, use_.bytes.current + bytes);
}

void MemoryUse::reset_peak() {
  const std::scoped_lock lock(mutex_);
  for (Amount* amount : {&use_.bytes, &use_.buffers}) amount->peak = amount->current;
}

void MemoryUse::reset_totals() {
  const std::scoped_lock lock(mutex_);
  for (Amount* amount : {&use_.bytes, &use_.buffers}) amount->allocated = amount->freed = 0;
}

void MemoryUse::forget_since(const Snapshot& earlier) {
  const std::scoped_lock lock(mutex_);
  for (const auto field : {&Snapshot::bytes, &Snapshot::buffers}) {
    const int64_t current = (use_.*field).current;
    use_.*field = earlier.*field;
    (use_.*field).current = current;
  }
}

MemoryUse::Snapshot MemoryUse::snapshot() {
  const std::scoped_lock lock(mutex_);
  return use_;
}

}  // namespace tpu::diagnostics
