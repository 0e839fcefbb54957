// A decoding step makes hundreds of calls of some tens of microseconds. XLA's pool sleeps between
// them, and OpenMP would keep a spinning team for each of XLA's threads; hence this small pool.
#include "platform/cpu/kernels/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace tpu::cpu_kernels {
namespace {

thread_local bool in_task = false;

class Pool {
 public:
  Pool() {
    for (int64_t i = 1; i < thread_count(); ++i) std::thread([this] { serve(); }).detach();
  }

  void run(int64_t count, const std::function<void(int64_t)>& task) {
    // XLA runs independent kernels side by side. They take turns, since each can fill the cores.
    const std::scoped_lock turn(turn_);
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      const std::scoped_lock lock(sleep_);
      wake_.notify_all();
    }
    work();
    while (unfinished_ > 0) std::this_thread::yield();
    if (failed_.exchange(false)) throw std::bad_alloc();
  }

 private:
  void work() {
    in_task = true;
    int64_t left = unclaimed_;
    while (left > 0) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      // The claim keeps the caller waiting, so its task is still there.
      try {
        (*task_)(count_ - left);
      } catch (const std::bad_alloc&) {
        failed_ = true;
      }
      --unfinished_;
      left = unclaimed_;
    }
    in_task = false;
  }

  [[noreturn]] void serve() {
    constexpr auto kPatience = std::chrono::microseconds(200);
    while (true) {
      work();
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < deadline)
        std::this_thread::yield();
      if (unclaimed_ > 0) continue;
      std::unique_lock lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, [this] { return unclaimed_ > 0; });
      --sleepers_;
    }
  }

  std::atomic<bool> failed_{false};
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, sleepers_{0};
};

}  // namespace

int64_t thread_count() {
  // Every thread is woken for every kernel, and memory is saturated by a few.
  static constexpr int kMostThreads = 16;
  static const int count = [] {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0
               ? std::clamp(CPU_COUNT(&cores), 1, kMostThreads)
               : 1;
  }();
  return count;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& task, bool worth_sharing) {
  if (count <= 1 || !worth_sharing || in_task) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  static auto& pool = *new Pool;
  pool.run(count, task);
}

}  // namespace tpu::cpu_kernels
