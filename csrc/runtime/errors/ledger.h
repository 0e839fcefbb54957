// Sees to it that every error in the data is raised once, whether or not its result is ever read.
#pragma once

#include <map>

#include "runtime/errors/doubt.h"

namespace tpu::runtime {

// An error is raised on the thread that recorded its op, or on one that reads a result of it. Any
// thread takes those of the threads that have ended.
class Ledger {
 public:
  // Has the next cut compute `check`. Gives the doubt of what follows it.
  DoubtPtr watch(int device, ir::Value check, DoubtPtr before);
  // Forgets the checks that are known to have passed, and those that were set aside.
  void tidy();
  // Gives the fault of that check, which is this one unless another thread was first.
  std::shared_ptr<Fault> add(std::shared_ptr<Fault> fault);

  // The thread's checks that a wait looks at: those up to a launch of the device, and the later
  // ones that have finished.
  struct Reach {
    int device;
    uint64_t launch = UINT64_MAX;
    // A read makes the launches after this one itself. It leaves an unrelated error in those to the
    // next read, if there is still a tensor that the error concerns.
    uint64_t before_read = UINT64_MAX;
  };
  // Throws if a value with this doubt is spoiled, and otherwise as `raise_unreported` does.
  void raise_for_read(const DoubtPtr& doubt, Reach reach);
  // Throws the earliest error that has not been thrown.
  void raise_unreported(Reach reach);
  // For the exit: the errors of all threads, which then count as reported.
  std::vector<Error> take_unreported();

  // How many errors have been reported.
  uint64_t reports() const { return reports_.load(std::memory_order_relaxed); }

  // Stands for the training step that the recorder is in.
  Expiry expiry(Recorder recorder);
  void end_step(Recorder recorder);
  void end_recorder(Recorder recorder);

  // The trial to which this thread's checks belong from now on; optional.
  static void set_trial(std::shared_ptr<const Trial> trial);
  // While this is set, the thread's reads raise only if their own tensor is spoiled. Gives what it
  // was before.
  static bool hold_back(bool holds);

 private:
  struct Watched {
    DoubtPtr doubt;
    std::shared_ptr<Site> site;
  };

  // Resolves the recorder's checks that have finished, or that it must wait for.
  void collect(Recorder recorder, Reach reach, bool resolves);
  std::shared_ptr<Fault> report_earliest(Recorder recorder);
  bool report(Fault& fault);

  Mutex mutex_;
  std::vector<Watched> watched_;
  // By serial. A reported one stays for as long as anything refers to it.
  std::map<uint64_t, std::shared_ptr<Fault>> faults_;
  std::map<Recorder, Expiry> expiries_;
  std::atomic<uint64_t> reports_{0};
  std::atomic<bool> is_watching_{false}, has_ever_failed_{false};
};

}  // namespace tpu::runtime
