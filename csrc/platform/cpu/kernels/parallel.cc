// A decoding step makes hundreds of calls of some tens of microseconds. XLA's pool sleeps between
// them, and OpenMP would keep a spinning team for each of XLA's threads; hence this small pool.
#include "platform/cpu/kernels/parallel.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace tpu::cpu_kernels {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Every thread is woken for every kernel, and memory is saturated by a few.
constexpr int kMostThreads = 16;

thread_local bool in_task = false;

// Each thread has a share of the tasks, which are neighbours, so its memory streams. When it has
// done those, it helps with the shares of the others.
class Pool {
 public:
  Pool() {
    for (int64_t i = 1; i < threads_; ++i) std::thread([this, i] { serve(i); }).detach();
  }

  void run(int64_t count, const std::function<void(int64_t)>& task) {
    // XLA runs independent kernels side by side. They take turns, since each can fill the cores.
    const std::scoped_lock turn(turn_);
    task_ = &task;
    unfinished_.store(count, std::memory_order_relaxed);
    for (int64_t i = 0; i < threads_; ++i) {
      shares_[i].end = count * (i + 1) / threads_;
      shares_[i].unclaimed.store(shares_[i].end - count * i / threads_, std::memory_order_release);
    }
    ++calls_;
    if (sleepers_ > 0) {
      const std::scoped_lock lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    // To yield at once would hand the core to a thread of XLA's that only spins.
    for (const auto deadline = Clock::now() + 10us; unfinished_ > 0;) {
      if (Clock::now() > deadline) std::this_thread::yield();
    }
    if (failed_.exchange(false)) throw std::bad_alloc();
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed{0};
    int64_t end = 0;
  };

  void work(int64_t thread) {
    in_task = true;
    int64_t finished = 0;
    for (int64_t i = 0; i < threads_; ++i) {
      Share& share = shares_[(thread + i) % threads_];
      for (int64_t left = share.unclaimed; left > 0;) {
        if (!share.unclaimed.compare_exchange_weak(left, left - 1)) continue;
        // The claim keeps the caller waiting, so its task and its shares are still there.
        try {
          (*task_)(share.end - left);
        } catch (const std::bad_alloc&) {
          failed_ = true;
        }
        ++finished;
        left = share.unclaimed;
      }
    }
    if (finished > 0) unfinished_ -= finished;
    in_task = false;
  }

  [[noreturn]] void serve(int64_t thread) {
    uint64_t seen = 0;
    const auto is_called = [&] { return calls_ != seen; };
    while (true) {
      seen = calls_;
      work(thread);
      const auto deadline = Clock::now() + 200us;
      while (!is_called() && Clock::now() < deadline) std::this_thread::yield();
      if (is_called()) continue;
      std::unique_lock lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, is_called);
      --sleepers_;
    }
  }

  const int64_t threads_ = thread_count();
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  std::array<Share, kMostThreads> shares_;
  const std::function<void(int64_t)>* task_ = nullptr;
  std::atomic<uint64_t> calls_{0};
  std::atomic<int64_t> unfinished_{0}, sleepers_{0};
  std::atomic<bool> failed_{false};
};

}  // namespace

int64_t thread_count() {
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
