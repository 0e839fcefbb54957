#include "torch/tensor/addresses.h"

#include <map>

#include "support/locks.h"
#include "torch/tensor/allocator.h"

namespace tpu::device {
namespace {

Mutex mutex;
size_t size_after_sweep = 0;

// By address, which is never given out twice.
auto& published() {
  static auto& all = *new std::map<uintptr_t, c10::weak_intrusive_ptr<c10::StorageImpl>>;
  return all;
}

uintptr_t address_of(const c10::Storage& storage) {
  return reinterpret_cast<uintptr_t>(storage.data());
}

}  // namespace

void publish_address(const c10::Storage& storage) {
  if (!has_slot(storage)) return;
  const std::scoped_lock lock(mutex);
  published().emplace(address_of(storage), storage.getWeakStorageImpl());
  if (published().size() <= 2 * size_after_sweep) return;
  std::erase_if(published(), [](const auto& entry) { return entry.second.expired(); });
  size_after_sweep = published().size();
}

std::optional<Owner> find_owner(const c10::Storage& borrower) {
  const uintptr_t address = address_of(borrower);
  std::unique_lock lock(mutex);
  const auto after = published().upper_bound(address);
  if (after == published().begin()) return std::nullopt;
  const auto [start, weak] = *std::prev(after);
  lock.unlock();
  c10::Storage owner(weak.lock());
  // Resizing gives a storage another address.
  if (!owner || address_of(owner) != start || address + borrower.nbytes() > start + owner.nbytes())
    return std::nullopt;
  return Owner{std::move(owner), address - start};
}

}  // namespace tpu::device
