// The narrow formats of caches and of quantised weights, as vectors of float32.
#pragma once

#include <cmath>

#include "platform/cpu/kernels/problems.h"
#include "platform/cpu/kernels/vector/simd.h"

namespace tpu::cpu_kernels::TPU_ISA {

using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;

inline Ints shift_left(Ints x, int count) {
  return reinterpret_cast<Ints>(reinterpret_cast<Words>(x) << count);
}

// With kFinite it has no infinities, and one NaN of each sign.
template <class Bits, int kExponent, bool kFinite = false>
struct NarrowFloat {
  static constexpr int kWidth = 8 * sizeof(Bits), kMantissa = kWidth - 1 - kExponent;
  static constexpr int kBias = (1 << (kExponent - 1)) - 1,
                       kSpecialCodes = kFinite ? 1 : 1 << kMantissa;
  Bits bits;

  // From the highest bits of each lane. No step meets a subnormal float32, which XLA's threads
  // would take for zero.
  static Floats decode(Ints top) {
    constexpr int32_t kGreatest = ((1 << (kWidth - 1)) - 1) << (24 + kExponent - kWidth);
    constexpr int32_t kSpecial = kFinite ? kGreatest : ((1 << kExponent) - 1) << 23;
    constexpr float kLeastNormal = 1.F / (1 << (kBias - 1));
    const Ints size = top >> (8 - kExponent) & kGreatest;
    const auto normal = reinterpret_cast<Floats>(size + ((127 - kBias) << 23));
    const Floats subnormal = 2 * normal - kLeastNormal;
    const auto finite = reinterpret_cast<Ints>(subnormal < normal ? subnormal : normal);
    return reinterpret_cast<Floats>((size >= kSpecial ? size | 255 << 23 : finite) |
                                    (top & INT32_MIN));
  }
};
using Float16 = NarrowFloat<uint16_t, 5>;
using Float8E5M2 = NarrowFloat<uint8_t, 5>;
using Float8E4M3 = NarrowFloat<uint8_t, 4, true>;

struct PowerOfTwo {
  uint8_t bits;

  static Floats decode(Ints top) {
    const Ints exponent = top >> 1 & 255 << 23;
    return exponent == 255 << 23 ? splat(NAN) : reinterpret_cast<Floats>(exponent);
  }
};

template <class Format>
  requires std::is_class_v<Format>
inline Floats load(const Format* source, Lanes lanes = first_lanes(kLanes)) {
  using Bytes [[gnu::vector_size(kLanes)]] = uint8_t;
  Bytes bytes{};
  Halves halves{};
  void* const bits = sizeof(Format) == 1 ? static_cast<void*>(&bytes) : &halves;
  if (lanes == first_lanes(kLanes)) {
    std::memcpy(bits, source, kLanes * sizeof(Format));
  } else {
    std::memcpy(bits, source, std::popcount(lanes) * sizeof(Format));
  }
  if constexpr (sizeof(Format) == 1) halves = __builtin_convertvector(bytes, Halves) << 8;
  return Format::decode(reinterpret_cast<Ints>(widen(halves)));
}

// Calls visit with the data as a pointer to its elements, which are floats of some kind.
template <class Visit>
void with_floats(const Elements& x, const Visit& visit) {
  switch (x.dtype) {
    case ir::DType::BF16:
      return visit(static_cast<const BFloat16*>(x.data));
    case ir::DType::F16:
      return visit(static_cast<const Float16*>(x.data));
    case ir::DType::F8E5M2:
      return visit(static_cast<const Float8E5M2*>(x.data));
    case ir::DType::F8E4M3FN:
      return visit(static_cast<const Float8E4M3*>(x.data));
    default:
      return visit(static_cast<const float*>(x.data));
  }
}

inline void copy(const Elements& source, int64_t count, float* destination) {
  const auto widen_all = [&](const auto* elements) { copy(elements, count, destination); };
  if (source.dtype == ir::DType::F8E8M0)
    return widen_all(static_cast<const PowerOfTwo*>(source.data));
  with_floats(source, widen_all);
}

}  // namespace tpu::cpu_kernels::TPU_ISA
