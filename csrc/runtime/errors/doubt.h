// An error in the data acts as it does on the CPU, only later. There, an op that fails gives no
// results and updates nothing, and the ops that would have used its results never run. Here they
// have all been recorded before the failure is known, so each storage has a *doubt* beside its
// value: the checks that had to pass for the program to get this far. If one of them fails:
//
//   - The tensors that were made from it are *spoiled*. Reading one raises.
//   - The updates of existing tensors are *dropped*. The program selects the old contents, by a
//     flag that runtime/errors/flags.h builds from the doubt.
//   - A tensor whose update was dropped is sound, and can be read. But the CPU would not have gone
//     on to use it, so what is updated from it is dropped as well: an optimiser must not step on
//     gradients that stayed zero. That lasts until the error is raised or the training step ends.
//
// Doubts form a graph without cycles, in which they share their history. Once a doubt has been
// *resolved* into the faults that it stands for, it lets go of that history. A doubt is resolved
// only at points that follow from the program, never because a launch happens to have finished, so
// the graph, and the programs that are built from it, do not depend on timing.
#pragma once

#include "runtime/buffer.h"
#include "runtime/slot.h"

namespace tpu::runtime {

// Ops that are recorded before it is known whether the program really gets to them.
struct Trial {
  enum class State : uint8_t { Open, Confirmed, Dismissed };
  std::atomic<State> state{State::Open};
};

// A check that failed, though all before it had passed.
struct Fault {
  Error error;
  uint64_t serial;
  std::atomic<Recorder> recorder;
  std::shared_ptr<const Trial> trial;
  // The count of reports once this one was made, or 0.
  std::atomic<uint64_t> reported_at{0};

  Trial::State state() const { return trial ? trial->state.load() : Trial::State::Confirmed; }
};

struct Finding {
  std::shared_ptr<Fault> fault;
  // If not, it only had an update dropped.
  bool spoils;

  // Whether it stops the updates that were recorded when the count of reports was `reports`.
  bool stops(uint64_t reports) const;
};
using Findings = std::vector<Finding>;

// What the slot of a Check holds once that has been launched: the place of its flags.
class Verdict final : public Data {
 public:
  // Without a launch, the checks have passed.
  static ir::Value of(LaunchPtr launch, size_t first, size_t count);
  Verdict(LaunchPtr launch, size_t first, size_t count)
      : Data(nullptr, Source::Program, launch ? launch->number() : 0),
        launch(std::move(launch)),
        first(first),
        count(count) {}

  const LaunchPtr launch;
  const size_t first, count;
};

// The check of one op, or all those of a compiled graph.
struct Site {
  // It holds a Check, and after the next cut a Verdict.
  Slot slot;
  std::atomic<Recorder> recorder;
  std::shared_ptr<const Trial> trial;

  // Cuts if need be, and waits.
  std::optional<Error> outcome();
};

// A flag on the device that stands for all the doubts of one backward pass, so that the optimiser's
// program can be launched without waiting for that pass.
struct Summary {
  Slot flag;
  uint64_t reports;
};

// Is set when a training step has ended.
using Expiry = std::shared_ptr<std::atomic<bool>>;

class Doubt {
 public:
  enum class Kind : uint8_t {
    // The site is checked after `first` has passed.
    Check,
    // Of a value that is made from two.
    Either,
    // The old contents had `first`, and were updated unless `second` failed.
    Updated,
    // The same, but the update did not read them.
    Replaced
  };
  struct Links {
    DoubtPtr first, second;
    std::shared_ptr<Site> site;
  };

  Doubt(Kind kind, Links links, Expiry expiry = nullptr);
  Doubt(const Doubt&) = delete;
  Doubt& operator=(const Doubt&) = delete;
  ~Doubt();

  // Null once it is resolved.
  Links links() const;
  std::shared_ptr<Summary> summary() const;
  void set_summary(std::shared_ptr<Summary> summary) const;

  const Kind kind;
  // Later doubts have higher ones.
  const uint64_t serial;
  // The count of reports when it was made.
  const uint64_t reports;
  // Whether all of its checks are known to have been launched.
  mutable std::atomic<bool> is_launched{false};

 private:
  friend class Resolver;
  friend DoubtPtr make_doubt(Kind, Links, Expiry);
  friend DoubtPtr after_update(const DoubtPtr&, const DoubtPtr&, bool);
  friend DoubtPtr unexpired(DoubtPtr);
  friend bool covers(const DoubtPtr&, const DoubtPtr&);

  uint32_t depth_ = 1;
  // Of an update: when its being dropped stops mattering, and the doubt that is left then.
  Expiry expiry_;
  DoubtPtr base_;
  mutable Links links_;
  mutable std::optional<Findings> findings_;
  mutable std::shared_ptr<Summary> summary_;
};

// A null doubt is none.

DoubtPtr make_doubt(Doubt::Kind kind, Doubt::Links links, Expiry expiry = nullptr);
DoubtPtr either(const DoubtPtr& a, const DoubtPtr& b);
// Of a storage after an update that is dropped if `cause` fails.
DoubtPtr after_update(const DoubtPtr& old, const DoubtPtr& cause, bool reads_old);
DoubtPtr unexpired(DoubtPtr doubt);
// Whether all that `part` spoils, `whole` does too. It looks only so far, and then says no.
bool covers(const DoubtPtr& whole, const DoubtPtr& part);

// Cuts if need be, and waits.
Findings resolve(const DoubtPtr& doubt);
// Whether an update that depends on `doubt` is dropped.
bool stops(const DoubtPtr& doubt, uint64_t reports);

}  // namespace tpu::runtime
