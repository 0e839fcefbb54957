// A slot is where a tensor's storage keeps its value. It is in one of these states:
//
//   Empty      It has never been written, and reads as zeros.
//   Pending    It holds a recorded node, and is in its device's list. The next cut of the thread
//              that last wrote or read it will compute it.
//   Claimed    A cut has moved it to a list of its own, and is finding a program. That may take
//              minutes, so meanwhile it can be read and written as if it were pending.
//   Launching  The cut has decided which inputs to donate and is calling the plugin. The node may
//              refer to buffers that are about to be overwritten, so `get` waits for the result.
//   Ready      It holds a buffer, which its program may still be computing.
//   Set aside  Its node could not be computed, and is in no list. The next `get` makes it pending
//              again; by then the cause, such as a lack of memory, may be gone.
//   Spoiled    It has lost its value, and `get` throws why.
//
// A write takes a slot from any state to Pending or Ready. A cut that fails returns its slots to
// Pending. The slots of a capture hold nodes but are in no list, since no cut must compute them.
#pragma once

#include <exception>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "ir/node.h"
#include "runtime/recorder.h"
#include "support/locks.h"

namespace tpu::runtime {

class Slot;
class PendingSlots;
struct Device;
// See runtime/errors/doubt.h.
class Doubt;
using DoubtPtr = std::shared_ptr<const Doubt>;

// In the order in which they were written.
struct SlotList {
  Slot* first = nullptr;
  Slot* last = nullptr;
  bool is_launching = false;
  // Of a claim: who has written or read its slots, and so may need their results.
  InlineVector<Recorder, 2> users;
};

class Slot {
 public:
  explicit Slot(int device);
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot();

  int device() const;
  bool is_captured() const { return is_captured_; }
  ir::Value get() { return get(nullptr, nullptr); }
  // Also gives the doubt of the value, unless that is the `known` one.
  ir::Value get(const Doubt* known, DoubtPtr* doubt);
  DoubtPtr doubt() const;
  // Looks without making the slot this thread's.
  struct Glance {
    ir::Value ready;
    bool is_waiting;
  };
  Glance peek() const;
  bool has_been_written() const { return has_been_written_.load(std::memory_order_relaxed); }
  // Null unless the slot is spoiled.
  std::exception_ptr failure() const;
  // Throws if a dry run would leave a real tensor with a stand-in for its value. So does `set`.
  void require_writable() const;
  void set(ir::Value value, DoubtPtr doubt = nullptr);
  void set_doubt(DoubtPtr doubt);
  void spoil(std::exception_ptr failure);
  // Makes a slot of a capture an ordinary one. It is set aside with zeros of the type that it held.
  void release_from_capture();
  // Of what it holds, if anything. This changes no state.
  std::optional<ir::Type> type() const;
  // Sets another form of the same contents, unless they have changed since `expected`.
  void replace(const ir::Value& expected, ir::Value value);

 private:
  friend class PendingSlots;
  friend class Claim;

  bool is_writable() const;
  // These need the lock. The old value is returned, to be destroyed outside it.
  void move_to(SlotList* list);
  ir::Value exchange(ir::Value value, Recorder recorder);

  Device& device_;
  bool is_captured_;
  // The number of the dry run in which it was made, or 0.
  int32_t dry_run_;
  std::atomic<bool> has_been_written_{false};
  ir::Value value_;
  DoubtPtr doubt_;
  std::exception_ptr failure_;
  Recorder recorder_ = kNobody;
  SlotList* list_ = nullptr;
  Slot* previous_ = nullptr;
  Slot* next_ = nullptr;
};

// The slots of one device that wait for a cut, and the lock of all its slots.
class PendingSlots {
 public:
  // Makes the next cut compute `value` though no tensor holds it, for the sake of its effects.
  void keep(int device, ir::Value value);
  // After a cut, lets go of those that it computed or gave up.
  void drop_kept();

  // Waits for the cuts of other threads that have claimed slots which `recorder` uses.
  void await_claims(Recorder recorder);
  std::vector<ir::Value> values();
  // Gives to `recorder` the pending slots that are `wanted`. Tells whether any was another's.
  bool hand_over(Recorder recorder, const std::function<bool(Recorder, const ir::Node*)>& wanted);

 private:
  friend class Slot;
  friend class Claim;

  SpinLock mutex_;
  SlotList pending_;
  std::vector<SlotList*> claims_;
  // Differs between two moments if any slot was used between them.
  uint64_t activity_ = 0;
  // Counts the claims that have ended, which is what threads wait on.
  std::atomic<uint32_t> endings_{0};
  std::list<Slot> kept_;
};

// The slots that one launch will fill. Those that it has not filled when it dies are pending again.
class Claim {
 public:
  // Takes the pending slots of `recorder` that belong to the dry run, or those that do not. Of
  // these it takes only the ones whose nodes are `wanted`, if that is given.
  Claim(Device& device, Recorder recorder, bool of_dry_run,
        const std::function<bool(const ir::Node*)>& wanted = {});
  // Takes nothing yet. For a launch that knows its slots.
  explicit Claim(Device& device)
      : Claim(device, kNobody, false, [](const ir::Node*) { return false; }) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  // What the slots held when they were claimed. It can be taken once.
  std::vector<ir::Value> take_values() { return std::move(values_); }

  // Moves to Launching. If any slot of the device has been used since the claim was made, this
  // calls `recheck`, under the lock, with the nodes that the claimed slots still hold.
  void begin_launch(const std::function<void(const std::vector<const ir::Node*>&)>& recheck);
  // Also takes these slots. `inspect` is called under the lock, with the node of each.
  void begin_launch(const std::vector<Slot*>& slots,
                    const std::function<void(size_t, const ir::Node*)>& inspect);

  // `result` gives the buffer for the slot that holds a node. A null one leaves its slot as it is.
  void resolve(const std::function<ir::Value(const ir::Node*)>& result);
  void resolve(const std::vector<Slot*>& slots, std::vector<ir::Value> results);
  void spoil(const std::exception_ptr& failure);
  void set_aside();

 private:
  PendingSlots& slots_;
  SlotList list_;
  uint64_t activity_;
  std::vector<ir::Value> values_;
};

}  // namespace tpu::runtime
