#pragma once

#include <string>
#include <vector>

#include "support/locks.h"

namespace tpu::diagnostics {

// Something to tell the user.
struct Report {
  enum class Kind : uint8_t { Warning, Compilation };
  Kind kind;
  std::string text;
};

// Reports queue up, because the listener runs Python code, which may use the device. They are
// delivered once a cut is over.
class Reports {
 public:
  using Listener = void (*)(const Report&);

  void set_listener(Listener listener) { listener_ = listener; }
  // Any thread may deliver a warning.
  void warn(std::string text);
  // The listener names the line that caused a compile, so only this thread will deliver this.
  void note_compile(std::string text);
  void deliver();

 private:
  struct Queued {
    Report report;
    std::thread::id thread;
  };

  Mutex mutex_;
  std::vector<Queued> queue_;
  std::atomic<Listener> listener_{nullptr};
};

}  // namespace tpu::diagnostics
