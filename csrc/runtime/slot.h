#pragma once

#include <exception>
#include <mutex>
#include <vector>

#include "ir/node.h"
#include "support/spin_lock.h"

namespace tpu::runtime {

// Where a tensor's storage keeps its value: nothing yet, a pending node, or a buffer. What the
// slots of a device have pending is what its next program computes.
class Slot {
 public:
  explicit Slot(int device);
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot();

  int device() const { return device_; }
  // Throws if the slot is spoiled. A value that was set aside becomes pending again.
  ir::Value get() const;
  // Null unless `get` would throw.
  std::exception_ptr failure() const;
  // Throws if a DryRun would leave a real tensor with a stand-in for its value. So does `set`.
  void require_writable() const;
  void set(ir::Value value);
  // Drops the value. Reads throw `failure` until the next write.
  void spoil(std::exception_ptr failure);
  // Sets another form of the same contents, unless they have changed since `expected`.
  void replace(const ir::Value& expected, ir::Value value);

 private:
  friend class PendingSlots;

  bool is_writable() const;
  // Each needs the lock, and does nothing if it is done already.
  void enlist() const;
  void delist() const;
  // Needs the lock. Returns the old value, to be destroyed outside it.
  ir::Value exchange(ir::Value value);

  int device_;
  bool captured_;
  int32_t dry_run_;
  ir::Value value_;
  std::exception_ptr failure_;
  // Its place among the pending slots of its device.
  mutable bool listed_ = false;
  mutable Slot* previous_ = nullptr;
  mutable Slot* next_ = nullptr;
};

// Locks all slots, and gives access to those of one device that are pending.
class PendingSlots {
 public:
  explicit PendingSlots(int device);

  // One for each slot, in the order in which they were written.
  std::vector<const ir::Node*> nodes() const;
  // Differs between two calls if any slot was used between them.
  static uint64_t activity();

  // `result` gives the buffer that replaces a node, or null to leave it pending.
  template <class Function>
  void resolve(const Function& result) {
    for (Slot *slot = first(), *next = nullptr; slot != nullptr; slot = next) {
      next = slot->next_;
      if (const ir::Value* ready = result(slot->value_.node())) slot->exchange(*ready);
    }
  }
  void set(Slot& slot, ir::Value ready) const { slot.exchange(std::move(ready)); }
  void spoil(const ir::Node* node, const std::exception_ptr& failure);
  // Leaves `node` out of later programs until one of its slots is read. By then the cause of its
  // failure, such as a lack of memory, may be gone.
  void set_aside(const ir::Node* node);

 private:
  Slot* first() const;

  std::unique_lock<SpinLock> lock_;
  int device_;
};

}  // namespace tpu::runtime
