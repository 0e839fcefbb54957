#include "diagnostics/metrics.h"

#include <array>
#include <vector>

#include "runtime/backend.h"

namespace tpu::runtime {
namespace {

struct Mailbox {
  std::mutex mutex;
  std::vector<Report> reports;
  std::atomic<void (*)(const Report&)> listener{nullptr};
};

Mailbox& mailbox() {
  static auto& box = *new Mailbox;
  return box;
}

void grow(MemoryUse::Amount& amount, int64_t by) {
  amount.current += by;
  amount.allocated += by;
  amount.peak = std::max(amount.peak, amount.current);
}

void shrink(MemoryUse::Amount& amount, int64_t by) {
  amount.current -= by;
  amount.freed += by;
}

}  // namespace

Metrics& metrics() {
  static Metrics counters;
  return counters;
}

MemoryUse& MemoryUse::of(int device) {
  static auto& devices = *new std::array<MemoryUse, kMostDevices>;
  return devices.at(device);
}

void MemoryUse::allocate(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  grow(use_.bytes, bytes);
  grow(use_.buffers, 1);
}

void MemoryUse::free(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  shrink(use_.bytes, bytes);
  shrink(use_.buffers, 1);
}

void MemoryUse::borrow(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  use_.bytes.peak = std::max(use_.bytes.peak, use_.bytes.current + bytes);
}

void MemoryUse::reset_peak() {
  const std::scoped_lock lock(mutex_);
  for (Amount* amount : {&use_.bytes, &use_.buffers}) amount->peak = amount->current;
}

void MemoryUse::reset_totals() {
  const std::scoped_lock lock(mutex_);
  for (Amount* amount : {&use_.bytes, &use_.buffers}) amount->allocated = amount->freed = 0;
}

void MemoryUse::forget_since(const Snapshot& earlier) {
  const std::scoped_lock lock(mutex_);
  for (const auto field : {&Snapshot::bytes, &Snapshot::buffers}) {
    const int64_t current = (use_.*field).current;
    use_.*field = earlier.*field;
    (use_.*field).current = current;
  }
}

MemoryUse::Snapshot MemoryUse::snapshot() {
  const std::scoped_lock lock(mutex_);
  return use_;
}

void report(Report::Kind kind, std::string text) {
  const std::scoped_lock lock(mailbox().mutex);
  mailbox().reports.push_back({kind, std::move(text)});
}

void deliver_reports() {
  std::vector<Report> reports;
  {
    const std::scoped_lock lock(mailbox().mutex);
    reports.swap(mailbox().reports);
  }
  for (const Report& each : reports) {
    if (const auto listener = mailbox().listener.load()) listener(each);
  }
}

void set_report_listener(void (*listener)(const Report&)) { mailbox().listener = listener; }

}  // namespace tpu::runtime
