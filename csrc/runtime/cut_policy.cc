#include "runtime/cut_policy.h"

#include <algorithm>
#include <span>

#include "support/text.h"

namespace tpu::runtime {
namespace {

constexpr size_t kUsualOps = 256, kHardOps = 65536;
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

bool CutPolicy::record_op(Recorder recorder, uint32_t op) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(streams_, recorder, &Stream::recorder);
  Stream& stream = found != streams_.end() ? *found : streams_.emplace_back(Stream{recorder});
  std::vector<uint32_t>& ops = stream.ops;
  if (ops.empty()) ops.reserve(kUsualOps);
  ops.push_back(op);
  if (timeline_.is_on() && stream.since == 0) stream.since = diagnostics::Timeline::now();
  if (stream.period == 0 && ops.size() >= stream.next_search) {
    // The first half may hold whatever came before the loop.
    stream.period = find_period(std::span(ops).last(ops.size() / 2));
    stream.next_search = std::max(kSoftOps, 2 * ops.size());
  }
  if (stream.period > 0) return ops.size() % stream.period == 0;
  return ops.size() >= kHardOps || stream.uploaded_bytes >= kHardBytes;
}

void CutPolicy::record_upload(Recorder recorder, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto stream = std::ranges::find(streams_, recorder, &Stream::recorder);
  // With nothing pending, as while a model loads, an upload lives no longer than its tensor.
  if (stream == streams_.end()) return;
  stream->uploaded_bytes += bytes;
  if (stream->uploaded_bytes >= kSoftBytes) stream->next_search = 0;
}

void CutPolicy::reset(Recorder recorder) {
  std::vector<diagnostics::Span> spans;
  std::unique_lock lock(mutex_);
  std::erase_if(streams_, [&](const Stream& stream) {
    if (recorder != kEverybody && stream.recorder != recorder) return false;
    if (stream.since != 0) {
      spans.push_back({diagnostics::Track::Recording, str("record ", stream.ops.size(), " ops"),
                       device_, stream.since, diagnostics::Timeline::now()});
    }
    return true;
  });
  lock.unlock();
  for (diagnostics::Span& span : spans) timeline_.add(std::move(span));
}

}  // namespace tpu::runtime
