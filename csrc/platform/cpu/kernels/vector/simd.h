// The widest vectors of the instruction set that this file is compiled for, whose name is TPU_ISA.
// The portable form becomes SSE or NEON.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

namespace tpu::cpu_kernels::TPU_ISA {

#ifdef __AVX512F__
inline constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int64_t kLanes = 8;
#else
inline constexpr int64_t kLanes = 4;
#endif

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;
using BFloat16 = uint16_t;
// One bit for each lane.
using Lanes = uint32_t;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Calls body(0) to body(kCount - 1). In a function that is flattened, the indices become constants,
// and so arrays of vectors stay in registers.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unroll(const Body& body) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) body(i);
}

// Lane i is lane kSource(i) of `a` followed by `b`.
template <auto kSource>
inline Floats shuffle(Floats a, Floats b) {
  return [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    return Floats(__builtin_shufflevector(a, b, kSource(kIndices)...));
  }(std::make_integer_sequence<int, kLanes>());
}
inline Floats evens(Floats a, Floats b) {
  return shuffle<[](int i) { return 2 * i; }>(a, b);
}
inline Floats odds(Floats a, Floats b) {
  return shuffle<[](int i) { return 2 * i + 1; }>(a, b);
}

inline Floats splat(float x) { return x - Floats{}; }

inline Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

inline Lanes first_lanes(int64_t count) {
  return (Lanes{1} << std::clamp<int64_t>(count, 0, kLanes)) - 1;
}

inline Lanes lanes_where(Ints condition) {
#ifdef __AVX512F__
  return _mm512_movepi32_mask(reinterpret_cast<__m512i>(condition));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(reinterpret_cast<__m256>(condition));
#else
  Lanes lanes = 0;
  for (int i = 0; i < kLanes; ++i) lanes |= (condition[i] & 1) << i;
  return lanes;
#endif
}

inline Floats widen(Halves x) {
  return reinterpret_cast<Floats>(__builtin_convertvector(x, Ints) << 16);
}

inline Floats load(const float* source) {
  Floats x;
  std::memcpy(&x, source, sizeof x);
  return x;
}
inline Floats load(const BFloat16* source) {
#ifdef __AVX512F__
  const __m256i x = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
  return reinterpret_cast<Floats>(reinterpret_cast<Ints>(_mm512_maskz_cvtepu16_epi32(-1, x)) << 16);
#elif defined(__AVX2__)
  // GCC would widen each half by itself.
  const __m128i x = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return reinterpret_cast<Floats>(reinterpret_cast<Ints>(_mm256_cvtepu16_epi32(x)) << 16);
#else
  Halves x;
  std::memcpy(&x, source, sizeof x);
  return widen(x);
#endif
}
inline void store(float* destination, Floats x) { std::memcpy(destination, &x, sizeof x); }

// The other lanes are zero, and their memory need not exist.
inline Floats load(const float* source, Lanes lanes) {
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps(lanes, source);
#elif defined(__AVX2__)
  const Ints mask = (Ints{} + static_cast<int32_t>(lanes)) << (31 - lane_numbers());
  return _mm256_maskload_ps(source, reinterpret_cast<__m256i>(mask));
#else
  if (lanes == first_lanes(kLanes)) return load(source);
  Floats x{};
  for (int i = 0; i < kLanes; ++i) x[i] = (lanes >> i & 1) != 0 ? source[i] : 0;
  return x;
#endif
}
inline Floats load(const BFloat16* source, Lanes lanes) {
#ifdef __AVX512F__
  return widen(reinterpret_cast<Halves>(_mm256_maskz_loadu_epi16(lanes, source)));
#else
  if (lanes == first_lanes(kLanes)) return load(source);
  Halves x{};
  for (int i = 0; i < kLanes; ++i) x[i] = (lanes >> i & 1) != 0 ? source[i] : 0;
  return widen(x);
#endif
}
inline void store(float* destination, Floats x, Lanes lanes) {
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(destination, lanes, x);
#else
  if (lanes == first_lanes(kLanes)) return store(destination, x);
  for (int i = 0; i < kLanes; ++i) {
    if ((lanes >> i & 1) != 0) destination[i] = x[i];
  }
#endif
}

template <class Element>
inline void copy(const Element* source, int64_t count, float* destination) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(destination + i, load(source + i));
  const Lanes rest = first_lanes(count - i);
  if (rest != 0) store(destination + i, load(source + i, rest), rest);
}

// Whether the CPU multiplies pairs of bfloat16, at twice the rate of float32.
inline bool can_multiply_pairs() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// With kPairs, each lane of `a` and `b` holds two bfloat16, and both products are added.
template <bool kPairs>
inline Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef __AVX512F__
  // Its intrinsic would need a fourth instruction set.
  if constexpr (kPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
  return sum + a * b;
}

// Lane i is the sum of the lanes of vector i.
template <size_t kCount>
[[gnu::always_inline]] inline Floats add_lanes(std::array<Floats, kCount> vectors) {
  static_assert(std::has_single_bit(kCount) && kCount <= kLanes);
  unroll<std::countr_zero(uint64_t{kLanes})>([&](int level) {
    const int count = kCount >> level;
    unroll<(kCount + 1) / 2>([&](int i) {
      if (i > 0 && 2 * i >= count) return;
      const Floats a = vectors[2 * i], b = vectors[count > 1 ? 2 * i + 1 : 0];
      vectors[i] = evens(a, b) + odds(a, b);
    });
  });
  return vectors[0];
}

// The sums of the lanes of four vectors. Shuffles within 128 bits are the cheap ones.
[[gnu::always_inline]] inline std::array<float, 4> add_lanes_of_four(
    const std::array<Floats, 4>& x) {
  const auto add_neighbours = [](Floats a, Floats b) {
    constexpr auto kEven = [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * int{kLanes}; };
    return shuffle<kEven>(a, b) + shuffle<[](int i) { return decltype(kEven)()(i) + 1; }>(a, b);
  };
  Floats sums = add_neighbours(add_neighbours(x[0], x[1]), add_neighbours(x[2], x[3]));
  if constexpr (kLanes > 8) sums += shuffle<[](int i) { return (i + 8) % kLanes; }>(sums, sums);
  if constexpr (kLanes > 4) sums += shuffle<[](int i) { return (i + 4) % kLanes; }>(sums, sums);
  std::array<float, 4> totals;
  std::memcpy(totals.data(), &sums, sizeof totals);
  return totals;
}

[[gnu::always_inline]] inline void transpose(std::array<Floats, kLanes>& square) {
  unroll<std::countr_zero(uint64_t{kLanes})>([&](int /*level*/) {
    const std::array<Floats, kLanes> before = square;
    unroll<kLanes / 2>([&](int i) {
      square[i] = evens(before[2 * i], before[2 * i + 1]);
      square[kLanes / 2 + i] = odds(before[2 * i], before[2 * i + 1]);
    });
  });
}

// For x <= 0 or NaN. It is 2^n e^r, with |r| <= ln(2) / 2, and Taylor's series for e^r.
inline Floats exp_of_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23F, kLog2E = 1.442695041F;
  constexpr float kLn2High = 0.693359375F, kLn2Low = -2.12194440e-4F;
  const Floats shifted = x * kLog2E + kRounder, n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = splat(1.F / 5040);
  for (const float factorial : {720.F, 120.F, 24.F, 6.F, 2.F, 1.F, 1.F})
    series = series * r + 1 / factorial;
  const auto power = reinterpret_cast<Floats>((reinterpret_cast<Ints>(shifted) + 127) << 23);
  return x < -87.F ? Floats{} : series * power;
}

}  // namespace tpu::cpu_kernels::TPU_ISA
