#include "runtime/launcher.h"

#include <thread>

#include "host/interrupt.h"

namespace tpu::runtime {

void Launcher::submit(std::function<void()> job) {
  try {
    std::call_once(starting_, [this] { std::thread([this] { serve(); }).detach(); });
  } catch (const std::system_error&) {
    return job();  // The system has no thread to give, so no other job is waiting.
  }
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  ++submitted_;
  lock.unlock();
  has_jobs_.notify_one();
}

bool Launcher::is_busy() {
  const std::scoped_lock lock(mutex_);
  return finished_ < submitted_;
}

void Launcher::await() {
  std::unique_lock lock(mutex_);
  const uint64_t goal = submitted_;
  if (finished_ == goal) return;
  lock.unlock();
  host::await([&](std::chrono::milliseconds time) {
    std::unique_lock again(mutex_);
    return has_finished_.wait_for(again, time, [&] { return finished_ >= goal; });
  });
}

void Launcher::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    has_jobs_.wait(lock, [this] { return !jobs_.empty(); });
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    std::exchange(job, nullptr)();
    lock.lock();
    ++finished_;
    lock.unlock();
    has_finished_.notify_all();
  }
}

}  // namespace tpu::runtime
