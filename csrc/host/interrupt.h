// Lets Ctrl-C end a long compile or wait. The work goes on in the background, and nothing is lost.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <utility>

#include "pjrt/client.h"

namespace tpu::host {

// Not a std::exception, since it is no failure and must pass the code that handles those.
struct Interrupted {};

// Says, while it lives, whether this thread's waits may throw Interrupted.
class Interruptibility {
 public:
  explicit Interruptibility(bool allowed) : before_(std::exchange(current(), allowed)) {}
  Interruptibility(const Interruptibility&) = delete;
  Interruptibility& operator=(const Interruptibility&) = delete;
  ~Interruptibility() { current() = before_; }

  static bool& current();

 private:
  bool before_;
};

// `handler` runs the user's own handlers of signals, which may throw, and may use the device.
void set_signal_handler(void (*handler)());
void handle_signals();

// Gives false if `body` was interrupted.
template <class Body>
bool unless_interrupted(const Body& body) {
  try {
    const Interruptibility allowed(true);
    body();
    return true;
  } catch (const Interrupted&) {
    return false;
  }
}

// Call with no lock held. After an interrupt whose handler does not throw, `body` starts again.
template <class Body>
void interruptibly(const Body& body) {
  if (Interruptibility::current()) return body();
  while (!unless_interrupted(body)) handle_signals();
}

// These throw nothing but Interrupted. `is_done` waits for at most the time that it is given.
void await(const std::function<bool(std::chrono::milliseconds)>& is_done);
void await(const pjrt::Event& event);
template <class Result>
void await(const std::shared_future<Result>& result) {
  await([&](auto time) { return result.wait_for(time) == std::future_status::ready; });
}

// Runs `work`, which must not throw, on a thread that nobody has to wait for.
void detach(std::function<void()> work);
bool has_detached_work();
bool was_ever_interrupted();

}  // namespace tpu::host
