#include "host/interrupt.h"

#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>

namespace tpu::host {
namespace {

std::atomic<void (*)()> signal_handler{nullptr};
std::atomic<int> detached{0};
std::atomic<bool> interrupted{false};

// Python notes a signal where only its own lock lets one look. So during a long wait, SIGINT is
// counted here on its way there.
class SignalCounter {
 public:
  SignalCounter() : seen_(count_) {
    const std::scoped_lock lock(mutex_);
    struct sigaction action{};
    if (users_++ > 0 || sigaction(SIGINT, nullptr, &action) != 0) return;
    const auto handler = action.sa_handler;
    if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN) return;
    if (handler != count) next_ = handler;
    action.sa_handler = count;
    sigaction(SIGINT, &action, nullptr);
  }
  SignalCounter(const SignalCounter&) = delete;
  SignalCounter& operator=(const SignalCounter&) = delete;
  ~SignalCounter() {
    const std::scoped_lock lock(mutex_);
    struct sigaction action{};
    if (--users_ > 0 || sigaction(SIGINT, nullptr, &action) != 0 || action.sa_handler != count)
      return;
    action.sa_handler = next_;
    sigaction(SIGINT, &action, nullptr);
  }

  bool has_counted() const { return count_ != seen_; }

 private:
  static void count(int signal) {
    next_.load()(signal);
    ++count_;
  }

  static inline std::mutex mutex_;
  static inline int users_ = 0;
  static inline std::atomic<void (*)(int)> next_{nullptr};
  static inline std::atomic<int> count_{0};
  int seen_;
};

}  // namespace

bool& Interruptibility::current() {
  thread_local bool allowed = false;
  return allowed;
}

void set_signal_handler(void (*handler)()) { signal_handler = handler; }

void handle_signals() {
  if (const auto handler = signal_handler.load()) handler();
}

void await(const std::function<bool(std::chrono::milliseconds)>& is_done) {
  using namespace std::chrono_literals;
  assert_unlocked("a wait");
  if (is_done(2ms)) return;
  const SignalCounter signals;
  while (!is_done(100ms)) {
    if (!signals.has_counted() || !Interruptibility::current()) continue;
    interrupted = true;
    throw Interrupted();
  }
}

void await(const pjrt::Event& event) {
  if (!Interruptibility::current() || event.ready()) return;
  const auto done = std::make_shared<std::promise<void>>();
  const std::shared_future<void> future = done->get_future();
  event.on_ready([done] { done->set_value(); });
  await(future);
}

void detach(std::function<void()> work) {
  // The thread counts for as long as its function exists, even if it cannot be started.
  ++detached;
  const std::shared_ptr<void> counted(nullptr, [](void*) { --detached; });
  std::thread([counted, work = std::move(work)] { work(); }).detach();
}

bool has_detached_work() { return detached > 0; }

bool was_ever_interrupted() { return interrupted; }

}  // namespace tpu::host
