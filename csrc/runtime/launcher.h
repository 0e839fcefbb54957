// A device's thread for launching blocks, so that the user's thread need not.
//
// A plugin makes a launch wait while 32 are in flight. So a thread that launched a program of many
// blocks itself would wait until the device had run nearly all of them, and record nothing
// meanwhile. It hands such a program over instead, and its outputs are *promised*: whoever needs
// one of their buffers waits until the program has been launched.
//
// Programs must reach the plugin in order, since a later one may overwrite what an earlier one
// reads. So while the launcher is busy, a program is either handed over too, or waits for it.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace tpu::runtime {

class Launcher {
 public:
  // Runs `job`, which must not throw, after those before it.
  void submit(std::function<void()> job);
  bool is_busy();
  // Waits for the jobs so far, unless it is interrupted.
  void await();

 private:
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable has_jobs_, has_finished_;
  std::deque<std::function<void()>> jobs_;
  uint64_t submitted_ = 0, finished_ = 0;
  std::once_flag starting_;
};

}  // namespace tpu::runtime
