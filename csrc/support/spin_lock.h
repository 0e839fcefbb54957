#pragma once

#include <atomic>
#include <thread>

namespace tpu {

// For the locks that every op takes several times and that are hardly ever contended. It costs one
// atomic instruction, where std::mutex costs two and two calls.
class SpinLock {
 public:
  void lock() {
    for (int tries = 0; held_.exchange(true, std::memory_order_acquire); ++tries) {
      // A launch may hold one for milliseconds.
      tries < 16 ? std::this_thread::yield()
                 : std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace tpu
