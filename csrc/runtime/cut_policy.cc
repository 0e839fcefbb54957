#include "runtime/cut_policy.h"

#include <span>

#include "diagnostics/timeline.h"
#include "runtime/backend.h"

namespace tpu::runtime {
namespace {

constexpr size_t kHardOps = 65536;
// Pending ops keep what was uploaded for them alive.
constexpr int64_t kSoftBytes = int64_t{256} << 20;
constexpr int64_t kHardBytes = int64_t{1} << 30;

// The shortest period that `ops` repeat at least twice, or 0. This is Knuth, Morris and Pratt's
// table of borders.
size_t find_period(std::span<const uint32_t> ops) {
  if (ops.empty()) return 0;
  std::vector<size_t> border(ops.size());
  for (size_t i = 1, length = 0; i < ops.size(); ++i) {
    while (length > 0 && ops[i] != ops[length]) length = border[length - 1];
    if (ops[i] == ops[length]) ++length;
    border[i] = length;
  }
  const size_t period = ops.size() - border.back();
  return 2 * period <= ops.size() ? period : 0;
}

}  // namespace

CutPolicy& CutPolicy::of(int device) {
  static auto& policies = *new std::array<CutPolicy, kMostDevices>;
  return policies.at(device);
}

bool CutPolicy::record_op(uint32_t op) {
  const std::scoped_lock lock(mutex_);
  ops_.push_back(op);
  if (timeline::is_on() && since_ == 0) since_ = timeline::now();
  if (period_ == 0 && ops_.size() >= next_search_) {
    // The first half may hold whatever came before the loop.
    period_ = find_period(std::span(ops_).last(ops_.size() / 2));
    next_search_ = std::max(kSoftOps, 2 * ops_.size());
  }
  if (period_ > 0) return ops_.size() % period_ == 0;
  return ops_.size() >= kHardOps || uploaded_bytes_ >= kHardBytes;
}

void CutPolicy::record_upload(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  // With nothing pending, as while a model loads, an upload lives no longer than its tensor.
  if (ops_.empty()) return;
  uploaded_bytes_ += bytes;
  if (uploaded_bytes_ >= kSoftBytes) next_search_ = 0;
}

std::pair<size_t, int64_t> CutPolicy::reset() {
  const std::scoped_lock lock(mutex_);
  const std::pair recorded(ops_.size(), std::exchange(since_, 0));
  ops_.clear();
  uploaded_bytes_ = 0;
  next_search_ = kSoftOps;
  period_ = 0;
  return recorded;
}

}  // namespace tpu::runtime
