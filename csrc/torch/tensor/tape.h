// Captures whatever its thread does to tensors, with no list of inputs or outputs.
//
// The first time that an existing storage is touched it gets a *shadow*: a slot of the capture,
// which holds a placeholder. From then on slot_of gives the shadow, so reads see the placeholder,
// and writes leave the real contents alone. Storages that are made meanwhile have slots of the
// capture anyway. The arguments of the graph are then the storages with shadows, and its results
// those that were written, and the new ones that are still alive at the end.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/flat_hash_map.h>

#include "runtime/executors/capture.h"
#include "runtime/slot.h"

namespace tpu::device {

class Tape {
 public:
  // A `Graph` runs only when it is replayed. A `Step` is recorded for real as soon as it has ended.
  enum class Purpose : uint8_t { Graph, Step };

  // Null unless this thread has begun one.
  static Tape* current() { return current_; }
  static Tape& begin(Purpose purpose);
  // Names the line of the user's code that is running.
  static void find_places_with(std::string (*find)());

  // For slot_of, which has found the storage's `own` slot.
  runtime::Slot& slot_for(const c10::Storage& storage, runtime::Slot& own);
  void note_new(const c10::Storage& storage);
  bool has_shadow(const c10::Storage& storage) const;
  // A storage that has never been written has no type yet, so its first use chooses one.
  ir::Value stand_for_empty(const c10::Storage& storage, ir::DType dtype, const ir::Dims& shape);

  // How a graph draws from a generator: from where that stands when a replay begins.
  struct Draws {
    at::Generator generator;
    uint64_t seed, first_offset, advance = 0;
    // Set before each replay.
    std::shared_ptr<std::array<uint64_t, 2>> state;
  };
  Draws& draws_of(const at::Generator& generator);

  struct Entry {
    c10::Storage storage;
    // Null for a new storage, and for one that was empty and never read.
    ir::Value placeholder;
    // Null if it was not written.
    ir::Value value;
    bool is_new;
  };
  struct Contents {
    // Those that existed come first, in the order of their first use.
    std::vector<Entry> entries;
    std::vector<Draws> draws;
    std::unique_ptr<runtime::Capture> capture;
  };
  // The new storages become ordinary ones, which hold zeros. The generators are as they were. Drop
  // the capture before recording anything.
  static Contents end();

  const Purpose purpose;

 private:
  explicit Tape(Purpose purpose);

  struct Shadow {
    c10::Storage storage;
    std::unique_ptr<runtime::Slot> slot;
    ir::Value placeholder;
  };

  static inline thread_local constinit Tape* current_ = nullptr;

  std::unique_ptr<runtime::Capture> capture_;
  std::vector<Shadow> shadows_;
  ska::flat_hash_map<const c10::StorageImpl*, size_t> shadow_of_;
  // A weak pointer keeps the address from being used again.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> made_;
  ska::flat_hash_set<const c10::StorageImpl*> is_made_;
  std::vector<Draws> draws_;
};

}  // namespace tpu::device
