#include "platform/cpu/kernels/streaming.h"

#include <array>
#include <atomic>

namespace tpu::cpu_kernels {
namespace {

// Measured on AMD's processors alone. Intel's then bypass the L2 cache too, and its prefetcher.
bool bypassing_is_free() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

bool should_bypass_caches(const void* data, int64_t bytes) {
  constexpr int64_t kMostCachedBytes = 96 << 20;
  constexpr int kTableBits = 12;
  // The bytes so far, and what they were at each matrix. A collision errs towards the caches.
  static std::atomic<int64_t> total{0};
  static std::array<std::atomic<int64_t>, 1 << kTableBits> totals_then;
  const size_t place = reinterpret_cast<uintptr_t>(data) * 0x9e3779b97f4a7c15 >> (64 - kTableBits);
  const int64_t now = total += bytes;
  return bypassing_is_free() && now - totals_then[place].exchange(now) > kMostCachedBytes;
}

}  // namespace tpu::cpu_kernels
