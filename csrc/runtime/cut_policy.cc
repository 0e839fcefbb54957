#include "runtime/cut_policy.h"

#include <algorithm>
#include <utility>

#include "support/text.h"

namespace tpu::runtime {
namespace {

constexpr size_t kUsualOps = 256, kHardOps = 65536;
// Pending ops keep what was uploaded for them alive.
constexpr int64_t kSoftBytes = int64_t{256} << 20;
constexpr int64_t kHardBytes = int64_t{1} << 30;

constexpr uint64_t kBase = 0x9e3779b97f4a7c15;
// A shorter turn may well be a part of other code, so it is known only until its loop ends.
constexpr size_t kLeastLastingTurn = 16;
constexpr int64_t kMostTurns = 4;

// Brings the `prefixes` up to date first, so a stream that nobody asks about pays nothing.
uint64_t hash_of_last(const std::vector<RecordedOp>& ops, std::vector<uint64_t>& prefixes,
                      size_t count, uint64_t power) {
  if (prefixes.empty()) prefixes.push_back(0);
  for (const RecordedOp& op : std::span(ops).subspan(prefixes.size() - 1))
    prefixes.push_back(prefixes.back() * kBase + 2 * uint64_t{op.id} + op.records_gradients + 1);
  return prefixes.back() - prefixes[ops.size() - count] * power;
}

}  // namespace

void CutPolicy::search(Stream& stream) {
  const size_t count = stream.ops.size();
  if (count >= std::min(stream.next_search_for_batches, stream.next_search)) {
    stream.next_search_for_batches = count + count / 2;
    if (stream.uploaded_bytes > 0 || !stream.ops.back().records_gradients)
      stream.period = find_changing_batches(stream.ops);
    stream.has_changing_batches = stream.period.has_value();
  }
  if (!stream.period && count >= stream.next_search) {
    stream.period = find_period(stream.ops);
    stream.next_search = std::max(kSoftOps, 2 * count);
  }
}

void CutPolicy::learn_turn(Stream& stream, size_t length) {
  if (std::ranges::count(turns_, stream.recorder, &Turn::recorder) == kMostTurns)
    turns_.erase(std::ranges::find(turns_, stream.recorder, &Turn::recorder));
  uint64_t power = 1;
  for (size_t i = 0; i < length; ++i) power *= kBase;
  turns_.push_back(
      {stream.recorder, length, hash_of_last(stream.ops, stream.prefixes, length, power), power});
}

bool CutPolicy::record_op(Recorder recorder, RecordedOp op) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(streams_, recorder, &Stream::recorder);
  Stream& stream = found != streams_.end() ? *found : streams_.emplace_back(Stream{recorder});
  std::vector<RecordedOp>& ops = stream.ops;
  if (ops.empty()) ops.reserve(kUsualOps);
  op.uploaded = std::exchange(stream.latest_bytes, 0);
  ops.push_back(op);

  if (timeline_.is_on() && stream.since == 0) stream.since = diagnostics::Timeline::now();

  stream.ends_with_turn = std::ranges::any_of(turns_, [&](const Turn& turn) {
    return turn.recorder == recorder && turn.length <= ops.size() &&
           hash_of_last(ops, stream.prefixes, turn.length, turn.power) == turn.hash;
  });
  if (stream.ends_with_turn) return true;
  if (!stream.period) search(stream);
  if (!stream.period) return ops.size() >= kHardOps || stream.uploaded_bytes >= kHardBytes;
  const auto [length, first] = *stream.period;
  if ((ops.size() - first) % length != 0) return false;
  if (stream.has_changing_batches) learn_turn(stream, length);
  stream.ends_with_turn = stream.has_changing_batches;
  return true;
}

void CutPolicy::record_upload(Recorder recorder, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto stream = std::ranges::find(streams_, recorder, &Stream::recorder);
  // With nothing pending, as while a model loads, an upload lives no longer than its tensor.
  if (stream == streams_.end()) return;
  stream->uploaded_bytes += bytes;
  stream->latest_bytes += bytes;
  if (stream->uploaded_bytes >= kSoftBytes) stream->next_search = 0;
}

void CutPolicy::reset(Recorder recorder) {
  std::vector<diagnostics::Span> spans;
  std::unique_lock lock(mutex_);
  std::erase_if(streams_, [&](const Stream& stream) {
    if (recorder != kEverybody && stream.recorder != recorder) return false;
    std::erase_if(turns_, [&](const Turn& turn) {
      return turn.recorder == stream.recorder && turn.length < kLeastLastingTurn &&
             !stream.ends_with_turn;
    });
    if (stream.since != 0) {
      spans.push_back({diagnostics::Track::Recording, str("record ", stream.ops.size(), " ops"),
                       device_, stream.since, diagnostics::Timeline::now()});
    }
    return true;
  });
  lock.unlock();
  for (diagnostics::Span& span : spans) timeline_.add(std::move(span));
}

void CutPolicy::forget(Recorder recorder) {
  reset(recorder);
  const std::scoped_lock lock(mutex_);
  std::erase_if(turns_, [&](const Turn& turn) {
    return recorder == kEverybody || turn.recorder == recorder;
  });
}

}  // namespace tpu::runtime
