// Programs in flight, and the errors that they find.
#pragma once

#include <deque>
#include <mutex>

#include "ir/build/builder.h"
#include "programs/program.h"

namespace tpu::runtime {

class Launch {
 public:
  // What the launch of one block gave. `flags`, if any, says which of its checks were violated.
  struct Part {
    pjrt::Event done;
    pjrt::Buffer flags;
    // The handles of the buffers that it overwrites. Destroying one would wait for it to start.
    std::vector<pjrt::Buffer> donated;
  };

  // There is a part for each step of the program, unless one of those could not be launched.
  Launch(programs::ProgramPtr program, std::vector<Part> parts,
         const std::vector<const ir::Node*>& checks = {});
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  bool finished() const;
  // Waits for the program, unless it is interrupted.
  void await() const;
  // Waits for the program and collects its errors, without throwing them.
  void settle();
  void on_finish(std::function<void()> callback) const;

  // What is known about a check so far.
  bool violates(size_t check) const {
    return settled_ && flags_[checks_[check].place] != std::byte{0};
  }
  bool may_violate(size_t check) const { return !settled_ || violates(check); }
  // Each of these waits first.
  void throw_if_violated(size_t check);
  void throw_if_unreported();
  bool has_unreported_error();

 private:
  struct Check {
    const char* origin;
    ir::Violation violation;
    int32_t place;
  };

  programs::ProgramPtr program_;
  // Of each block, and then of the copies of their flags.
  std::vector<pjrt::Event> events_;
  std::vector<Check> checks_;
  std::vector<std::byte> flags_;
  // What must live until it has run.
  std::vector<pjrt::Buffer> buffers_;
  std::exception_ptr failure_;
  std::once_flag settling_;
  std::atomic<bool> settled_{false}, reported_{false};
};
using LaunchPtr = std::shared_ptr<Launch>;

// A check that a buffer's contents depend on.
struct PendingCheck {
  LaunchPtr launch;
  size_t check;
  bool operator==(const PendingCheck&) const = default;
};
using PendingChecks = std::vector<PendingCheck>;

// The launches of one device, oldest first.
class LaunchQueue {
 public:
  // Waits while too many launches are in flight, since each holds on to its memory.
  void make_room();
  void push(LaunchPtr launch);
  LaunchPtr newest();
  // Waits for all, and throws the first error that no read has thrown.
  void drain();
  // After a read has thrown the failure of an execution, which later ones inherit.
  void forget_errors();

 private:
  // Waits until no more than this many of those that are in flight now still are.
  void retire(size_t most_in_flight);

  Mutex mutex_;
  std::deque<LaunchPtr> in_flight_;
  uint64_t retired_ = 0;
  LaunchPtr newest_, failed_;
};

}  // namespace tpu::runtime
