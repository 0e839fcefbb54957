#include "runtime/launch.h"

#include "host/interrupt.h"

namespace tpu::runtime {
namespace {

// One running and two queued keep a device busy.
constexpr size_t kMostInFlight = 3;

std::atomic<uint64_t> launches{0};

Error describe(const char* origin, const ir::attr::Check& what) {
  constexpr std::string_view kLate =
      ". Ops run later than they are called; set TORCH_TPU_LAUNCH_BLOCKING=1 to raise at the call";
  constexpr std::array kProblems = {"index out of range (out of bounds for its dimension)",
                                    "ZeroDivisionError",
                                    "probabilities must be finite, not negative and not all zero, "
                                    "and those of a single event at most 1",
                                    "expected all elements of std >= 0.0",
                                    "a tensor holds a value that the op does not accept",
                                    "assertion failed"};
  return {what.violation == ir::Violation::IndexOutOfRange ? ErrorKind::Index : ErrorKind::Runtime,
          str(origin, ": ", kProblems.at(static_cast<size_t>(what.violation)),
              what.message ? ": " + *what.message : "", kLate)};
}

}  // namespace

Launch::Launch(programs::ProgramPtr program, const std::vector<const ir::Node*>& checks)
    : number_(++launches), program_(std::move(program)), flags_(checks.size()) {
  checks_.reserve(checks.size());
  for (const ir::Node* check : checks)
    checks_.push_back(
        {check->origin, check->as<ir::attr::Check>(), program_->flag_places[checks_.size()]});
}

void Launch::issue(std::vector<Part> parts, const std::exception_ptr& failure) {
  failure_ = failure;
  events_.reserve(parts.size() + 1);
  for (Part& part : parts) {
    events_.push_back(std::move(part.done));
    std::ranges::move(part.donated, std::back_inserter(buffers_));
  }
  try {
    for (size_t step = 0, place = 0; step < parts.size(); ++step) {
      const size_t count = program_->schedule.steps[step].checks.size();
      if (count == 0) continue;
      events_.push_back(parts[step].flags.to_host(std::span(flags_).subspan(place, count), 1));
      buffers_.push_back(std::make_shared<pjrt::Buffer>(std::move(parts[step].flags)));
      place += count;
    }
  } catch (const Error&) {
    failure_ = std::current_exception();
  }
  std::unique_lock lock(mutex_);
  is_issued_ = true;
  const std::vector<std::shared_ptr<void>> callbacks = std::move(callbacks_);
  lock.unlock();
  for (size_t i = 0; !callbacks.empty() && i < events_.size(); ++i)
    events_[i].on_ready([callbacks] {});
  failure ? issuing_.set_exception(failure) : issuing_.set_value();
}

uint64_t Launch::latest_number() { return launches; }

// The plugin may still be writing to `flags_`.
Launch::~Launch() {
  if (is_issued_) settle();
}

bool Launch::finished() const {
  return settled_ ||
         (is_issued_ && std::ranges::all_of(events_ | std::views::reverse, &pjrt::Event::ready));
}

void Launch::await() const {
  if (settled_) return;
  if (!is_issued_) host::await(issued_);
  // The last usually ends last, and then the others need no waiting.
  for (const pjrt::Event& event : events_ | std::views::reverse) host::await(event);
}

void Launch::on_finish(std::function<void()> callback) const {
  // It is called when the last event lets go of this.
  const std::shared_ptr<void> shared(nullptr,
                                     [callback = std::move(callback)](void*) { callback(); });
  std::unique_lock lock(mutex_);
  if (!is_issued_) return callbacks_.push_back(shared);
  lock.unlock();
  for (const pjrt::Event& event : events_) event.on_ready([shared] {});
}

void Launch::settle() {
  std::call_once(settling_, [this] {
    issued_.wait();
    // Backwards, so that the first failure is kept, from which any others follow.
    for (const pjrt::Event& event : events_ | std::views::reverse) {
      try {
        event.wait();
      } catch (const Error&) {
        failure_ = std::current_exception();
      }
    }
    buffers_.clear();
    program_ = nullptr;
    settled_ = true;
  });
}

std::optional<Error> Launch::violation(size_t first, size_t count) {
  settle();
  for (const Check& check : std::span(checks_).subspan(first, count)) {
    if (flags_[check.place] != std::byte{0}) return describe(check.origin, check.what);
  }
  return std::nullopt;
}

std::exception_ptr Launch::failure() {
  settle();
  return failure_;
}

void LaunchQueue::retire(size_t most_in_flight) {
  std::optional<uint64_t> goal;
  while (true) {
    LaunchPtr oldest;
    std::unique_lock lock(mutex_);
    if (in_flight_.empty()) return;
    if (!goal) goal = retired_ + in_flight_.size() - std::min(most_in_flight, in_flight_.size());
    oldest = in_flight_[0];
    const bool must_wait = retired_ < *goal;
    lock.unlock();
    if (!must_wait && !oldest->finished()) return;
    oldest->await();
    const std::exception_ptr failure = oldest->failure();
    lock.lock();
    if (in_flight_.empty() || in_flight_[0] != oldest) continue;  // Another thread retired it.
    in_flight_.pop_front();
    ++retired_;
    if (!failure_) failure_ = failure;
  }
}

void LaunchQueue::make_room() { retire(kMostInFlight - 1); }

void LaunchQueue::push(LaunchPtr launch) {
  const std::scoped_lock lock(mutex_);
  in_flight_.push_back(launch);
  std::swap(newest_, launch);
}

LaunchPtr LaunchQueue::newest() {
  const std::scoped_lock lock(mutex_);
  return newest_;
}

void LaunchQueue::drain() {
  host::interruptibly([this] { retire(0); });
  raise_failure();
}

void LaunchQueue::raise_failure() {
  retire(SIZE_MAX);
  std::unique_lock lock(mutex_);
  const std::exception_ptr failure = std::exchange(failure_, nullptr);
  lock.unlock();
  if (failure) std::rethrow_exception(failure);
}

void LaunchQueue::forget_errors() {
  retire(0);
  const std::scoped_lock lock(mutex_);
  failure_ = nullptr;
}

}  // namespace tpu::runtime
