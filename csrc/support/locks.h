// The order of locks is that there is none: every lock of the runtime is a leaf. While a thread
// holds one, it takes no other (Python's included), does not wait, compile or call the plugin, and
// lets go of no value, since the last reference to a buffer calls the plugin. So no lock is held
// for long, and none can be part of a deadlock. Builds with a sanitizer check this rule.
//
// A thread that needs another's work waits for that work, and not for a lock: for the start of a
// plugin, for the compile of the same program, or for the cut that has claimed its slot.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace tpu {

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
[[gnu::visibility("default")]] inline thread_local bool holds_lock = false;

inline void assert_unlocked(const char* action) {
  if (!holds_lock) return;
  std::fprintf(stderr, "torch_tpu: a lock is held across %s\n", action);
  std::abort();
}
inline void note_locked(bool held) {
  if (held) assert_unlocked("taking another");
  holds_lock = held;
}
#else
inline void assert_unlocked(const char* /*action*/) {}
inline void note_locked(bool /*held*/) {}
#endif

class Mutex {
 public:
  void lock() {
    note_locked(true);
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    note_locked(false);
  }

 private:
  std::mutex mutex_;
};

// For the locks that every op takes several times and that are hardly ever contended. It costs one
// atomic instruction, where std::mutex costs two and two calls.
class SpinLock {
 public:
  void lock() {
    note_locked(true);
    for (int tries = 0; held_.exchange(true, std::memory_order_acquire); ++tries) {
      // A cut holds one while it walks all that is pending.
      tries < 16 ? std::this_thread::yield()
                 : std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  void unlock() {
    held_.store(false, std::memory_order_release);
    note_locked(false);
  }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace tpu
