#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace tpu {

// A running 128-bit hash for cache keys and checksums. It guards against accidents; the cache
// directory's permissions guard against attackers.
class Hash {
 public:
  Hash& add(uint64_t word) {
    low_ = mix(low_ ^ word, 0x9e3779b97f4a7c15);
    high_ = mix(high_ + word, 0xd1342543de82ef95);
    return *this;
  }
  Hash& add(const Hash& other) { return add(other.low_).add(other.high_); }
  Hash& add(std::string_view bytes) {
    add(bytes.size());
    for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
      uint64_t word = 0;
      std::memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
      add(word);
    }
    return *this;
  }
  template <class Range>
  Hash& add_all(const Range& words) {
    add(words.size());
    for (const auto word : words) add(static_cast<uint64_t>(word));
    return *this;
  }

  uint64_t word() const { return low_ ^ high_; }
  std::string hex() const {
    std::string out;
    for (const uint64_t half : {high_, low_}) {
      for (int shift = 60; shift >= 0; shift -= 4) out += "0123456789abcdef"[(half >> shift) & 15];
    }
    return out;
  }
  bool operator==(const Hash&) const = default;

 private:
  static uint64_t mix(uint64_t value, uint64_t multiplier) {
    const __uint128_t product = static_cast<__uint128_t>(value) * multiplier;
    return (static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64)) + multiplier;
  }

  uint64_t low_ = 0x243f6a8885a308d3;
  uint64_t high_ = 0x13198a2e03707344;
};

}  // namespace tpu

template <>
struct std::hash<tpu::Hash> {
  size_t operator()(const tpu::Hash& hash) const { return hash.word(); }
};
