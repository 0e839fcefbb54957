// Programs in flight, and the errors that they find.
#pragma once

#include <deque>
#include <future>
#include <mutex>

#include "ir/build/builder.h"
#include "programs/program.h"

namespace tpu::runtime {

// The launcher holds these, so that it has no part in when memory counts as free.
using SharedBuffer = std::shared_ptr<pjrt::Buffer>;

class Launch {
 public:
  // What the launch of one block gave. `flags`, if any, says which of its checks were violated.
  struct Part {
    pjrt::Event done;
    pjrt::Buffer flags;
    // The handles of the buffers that it overwrites. Destroying one would wait for it to start.
    std::vector<SharedBuffer> donated;
  };

  explicit Launch(programs::ProgramPtr program, const std::vector<const ir::Node*>& checks = {});
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  // Once its blocks have been given to the plugin, which may be on another thread. There is a part
  // for each step of the program, unless one of those could not be launched.
  void issue(std::vector<Part> parts, const std::exception_ptr& failure = nullptr);
  // Has that failure, if there was one.
  const std::shared_future<void>& issued() const { return issued_; }

  bool finished() const;
  // Waits for the program, unless it is interrupted.
  void await() const;
  // Waits for the program and collects its errors, without throwing them.
  void settle();
  void on_finish(std::function<void()> callback) const;

  // Later launches have higher ones.
  uint64_t number() const { return number_; }
  static uint64_t latest_number();
  bool is_settled() const { return settled_; }

  // These wait first. The error of the first of some checks that was violated:
  std::optional<Error> violation(size_t first, size_t count);
  // And why the program failed while it ran, if it did.
  std::exception_ptr failure();

 private:
  struct Check {
    const char* origin;
    ir::attr::Check what;
    int32_t place;
  };

  uint64_t number_;
  programs::ProgramPtr program_;
  // Of each block, and then of the copies of their flags.
  std::vector<pjrt::Event> events_;
  std::vector<Check> checks_;
  std::vector<std::byte> flags_;
  // What must live until it has run.
  std::vector<SharedBuffer> buffers_;
  std::exception_ptr failure_;
  std::once_flag settling_;
  std::atomic<bool> is_issued_{false}, settled_{false};
  std::promise<void> issuing_;
  std::shared_future<void> issued_ = issuing_.get_future();
  // Guards the change of `is_issued_`, and what waits for that to be called when it has finished.
  mutable Mutex mutex_;
  mutable std::vector<std::shared_ptr<void>> callbacks_;
};
using LaunchPtr = std::shared_ptr<Launch>;

// The launches of one device, oldest first.
class LaunchQueue {
 public:
  // Waits while too many launches are in flight, since each holds on to its memory.
  void make_room();
  void push(LaunchPtr launch);
  LaunchPtr newest();
  // Waits for all, and then does as `raise_failure`.
  void drain();
  // Throws if a launch that is known to have ended failed, and no read has thrown that.
  void raise_failure();
  // After a read has thrown the failure of an execution, which later ones inherit.
  void forget_errors();

 private:
  // Waits until no more than this many of those that are in flight now still are.
  void retire(size_t most_in_flight);

  Mutex mutex_;
  std::deque<LaunchPtr> in_flight_;
  uint64_t retired_ = 0;
  LaunchPtr newest_;
  std::exception_ptr failure_;
};

}  // namespace tpu::runtime
