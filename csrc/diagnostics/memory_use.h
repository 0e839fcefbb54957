#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <span>
#include <string_view>
#include <vector>

#include "support/locks.h"

namespace tpu::diagnostics {

// The memory of one device: its buffers, and in the peak the scratch space of its programs.
class MemoryUse {
 public:
  struct Amount {
    int64_t current = 0, peak = 0, allocated = 0, freed = 0;
  };
  struct Snapshot {
    Amount bytes, buffers;
  };
  // Its owner keeps it in place, and what it points to, until it is freed.
  struct Buffer {
    int64_t bytes;
    std::string_view dtype;
    std::span<const int64_t> shape;
    // The op whose result it is.
    const char* origin;
    // The plugin hides the real one. This is never given out twice.
    uint64_t address = 0;
    Buffer *previous = nullptr, *next = nullptr;
  };
  struct Record {
    uint64_t address;
    int64_t bytes;
    std::string_view dtype;
    std::vector<int64_t> shape;
    const char* origin;
    // In the history: whether it is the end of the buffer, and the microseconds since 1970.
    bool is_freed;
    int64_t time;
  };

  void allocate(Buffer& buffer);
  void free(Buffer& buffer);
  void borrow(int64_t bytes);
  void reset_peak();
  void reset_totals();
  // Takes the peaks and totals back to what they were.
  void forget_since(const Snapshot& earlier);
  Snapshot snapshot();

  std::vector<Record> live_buffers();
  // From now on the latest `length` allocations and frees are kept.
  void keep_history(size_t length, bool clears);
  std::vector<Record> history();

  // The most that the user allows.
  static constexpr int64_t kNoCap = INT64_MAX;
  std::atomic<int64_t> cap{kNoCap};

 private:
  void note(const Buffer& buffer, bool is_freed);

  SpinLock mutex_;
  Snapshot use_;
  Buffer* newest_ = nullptr;
  uint64_t next_address_ = uint64_t{1} << 40;
  size_t history_length_ = 0;
  std::deque<Record> history_;
};

}  // namespace tpu::diagnostics
