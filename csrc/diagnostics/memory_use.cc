#include "diagnostics/memory_use.h"

#include <algorithm>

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

}  // namespace

void MemoryUse::allocate(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  grow(use_.bytes, bytes);
  grow(use_.buffers, 1);
}

void MemoryUse::free(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  shrink(use_.bytes, bytes);
  shrink(use_.buffers, 1);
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
