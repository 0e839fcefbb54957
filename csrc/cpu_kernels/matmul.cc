// Written once over the compiler's generic vectors, and compiled for each instruction set.
#include "cpu_kernels/matmul.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "cpu_kernels/parallel.h"

namespace tpu::cpu_kernels {
namespace {

using BFloat16 = uint16_t;

constexpr int64_t kPrefetchBytes = 2048;

template <int kLanes>
struct Vectors {
  using Floats [[gnu::vector_size(4 * kLanes)]] = float;
  using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
};

// The kernels take two vectors of the matrix at a time. Of bfloat16 those are its even and its
// odd elements, which a shift and a mask extract without a shuffle.
template <int kLanes, class Element>
struct Kernel {
  using Floats = typename Vectors<kLanes>::Floats;
  using Words = typename Vectors<kLanes>::Words;
  struct Pair {
    Floats first, second;
  };
  static constexpr int64_t kStep = int64_t{2} * kLanes;
  static constexpr bool kInterleaved = sizeof(Element) == 2;

  template <class Vector>
  [[gnu::always_inline]] static Vector load(const void* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof vector);
    return vector;
  }

  [[gnu::always_inline]] static Pair load_pair(const float* source) {
    return {load<Floats>(source), load<Floats>(source + kLanes)};
  }
  [[gnu::always_inline]] static Pair load_pair(const BFloat16* source) {
    const auto words = load<Words>(source);
    return {reinterpret_cast<Floats>(words << 16), reinterpret_cast<Floats>(words & 0xffff0000)};
  }

  [[gnu::always_inline]] static float widen(float element) { return element; }
  [[gnu::always_inline]] static float widen(BFloat16 element) {
    return std::bit_cast<float>(uint32_t{element} << 16);
  }

  // Where element `i` of a run of whole steps is, once they are loaded as pairs.
  [[gnu::always_inline]] static int64_t lane_of(int64_t i) {
    return kInterleaved ? i / kStep * kStep + i % 2 * kLanes + i % kStep / 2 : i;
  }

  // Dot products of kRows rows, already in lane order, with kColumns rows of the matrix.
  template <int kRows, int kColumns>
  [[gnu::always_inline]] static void dot_tile(const Product& p, int64_t row, int64_t column) {
    const float* x = p.rows + row * p.depth;
    const Element* w = static_cast<const Element*>(p.matrix) + column * p.depth;
    const int64_t whole = p.depth / kStep * kStep;
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array drops the attribute.
    Floats sums[kRows][kColumns] = {};
    constexpr int64_t kPrefetched = kPrefetchBytes / sizeof(Element);
    const Element* ahead = w + kColumns * p.depth + kPrefetched;
    for (int64_t k = 0; k < whole; k += kStep, ahead += kColumns * kStep) {
#pragma GCC unroll 4
      for (int c = 0; c < kColumns; ++c) {
        // Memory streams fastest in order, so what lies ahead is fetched as one run.
        __builtin_prefetch(ahead + c * kStep);
        const Pair weights = load_pair(w + c * p.depth + k);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const Pair inputs = load_pair(x + r * p.depth + k);
          sums[r][c] += inputs.first * weights.first;
          sums[r][c] += inputs.second * weights.second;
        }
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int c = 0; c < kColumns; ++c) {
        float total = add_lanes(sums[r][c]);
        for (int64_t k = whole; k < p.depth; ++k)
          total += x[r * p.depth + k] * widen(w[c * p.depth + k]);
        p.result[(row + r) * p.columns + column + c] = total;
      }
    }
  }

  [[gnu::always_inline]] static float add_lanes(Floats vector) {
    using Quad = float __attribute__((vector_size(16)));
    Quad total{};
    for (int lane = 0; lane < kLanes; lane += 4)
      total += Quad{vector[lane], vector[lane + 1], vector[lane + 2], vector[lane + 3]};
    return (total[0] + total[2]) + (total[1] + total[3]);
  }

  template <int kColumns>
  [[gnu::always_inline]] static void dot_columns(const Product& p, int64_t column) {
    int64_t row = 0;
    for (; row + 2 <= p.row_count; row += 2) dot_tile<2, kColumns>(p, row, column);
    if (row < p.row_count) dot_tile<1, kColumns>(p, row, column);
  }

  // Adds kDepth rows of the matrix, scaled, to the result, which is in lane order meanwhile.
  template <int kDepth>
  [[gnu::always_inline]] static void add_rows(const Product& p, int64_t k, int64_t first,
                                              int64_t whole, int64_t last) {
    const Element* w = static_cast<const Element*>(p.matrix) + k * p.columns;
    for (int64_t row = 0; row < p.row_count; ++row) {
      std::array<float, kDepth> x{};
      std::copy_n(p.rows + row * p.depth + k, kDepth, x.begin());
      float* y = p.result + row * p.columns;
      for (int64_t column = first; column < whole; column += kStep) {
        Pair sums = load_pair(y + column);
#pragma GCC unroll 4
        for (int d = 0; d < kDepth; ++d) {
          __builtin_prefetch(w + (d + kDepth) * p.columns + column);
          const Pair weights = load_pair(w + d * p.columns + column);
          sums = {sums.first + x[d] * weights.first, sums.second + x[d] * weights.second};
        }
        std::memcpy(y + column, &sums.first, sizeof sums.first);
        std::memcpy(y + column + kLanes, &sums.second, sizeof sums.second);
      }
      for (int64_t column = whole; column < last; ++column) {
        for (int d = 0; d < kDepth; ++d) y[column] += x[d] * widen(w[d * p.columns + column]);
      }
    }
  }

  // Computes the columns of the result from `first` up to `last`.
  [[gnu::always_inline]] static void run(const Product& p, int64_t first, int64_t last) {
    if (p.transposed) {
      for (; first + 4 <= last; first += 4) dot_columns<4>(p, first);
      for (; first < last; ++first) dot_columns<1>(p, first);
      return;
    }
    const int64_t whole = first + (last - first) / kStep * kStep;
    for (int64_t row = 0; row < p.row_count; ++row)
      std::fill_n(p.result + row * p.columns + first, last - first, 0);
    int64_t k = 0;
    for (; k + 4 <= p.depth; k += 4) add_rows<4>(p, k, first, whole, last);
    for (; k < p.depth; ++k) add_rows<1>(p, k, first, whole, last);
    for (int64_t row = 0; kInterleaved && row < p.row_count; ++row) {
      for (float* y = p.result + row * p.columns + first; y < p.result + row * p.columns + whole;
           y += kStep) {
        const auto lanes = load<std::array<float, kStep>>(y);
        for (int64_t i = 0; i < kStep; ++i) y[i] = lanes[lane_of(i)];
      }
    }
  }
};

template <int kLanes>
[[gnu::always_inline]] inline void run_columns(const Product& p, int64_t first, int64_t last) {
  p.bfloat16 ? Kernel<kLanes, BFloat16>::run(p, first, last)
             : Kernel<kLanes, float>::run(p, first, last);
}

void run_portable(const Product& p, int64_t first, int64_t last) { run_columns<4>(p, first, last); }

#ifdef __x86_64__
[[gnu::target("avx2,fma")]] void run_avx2(const Product& p, int64_t first, int64_t last) {
  run_columns<8>(p, first, last);
}
[[gnu::target("avx512f")]] void run_avx512(const Product& p, int64_t first, int64_t last) {
  run_columns<16>(p, first, last);
}
#endif

template <int kLanes>
void multiply_with(Product p, void (*run)(const Product&, int64_t, int64_t)) {
  using Narrow = Kernel<kLanes, BFloat16>;
  std::vector<float> reordered;
  if (p.bfloat16 && p.transposed) {
    reordered.assign(p.rows, p.rows + p.row_count * p.depth);
    const int64_t whole = p.depth / Narrow::kStep * Narrow::kStep;
    for (int64_t start = 0; start < std::ssize(reordered); start += p.depth) {
      for (int64_t k = 0; k < whole; ++k) reordered[start + Narrow::lane_of(k)] = p.rows[start + k];
    }
    p.rows = reordered.data();
  }
  // Each thread gets equally many tasks, which are long enough for memory to stream.
  constexpr int64_t kTaskElements = 1 << 19, kTaskColumns = 2048;
  const int64_t share = (p.columns + thread_count() - 1) / thread_count();
  const int64_t wanted =
      share / (1 + (p.transposed ? share * p.depth / kTaskElements : share / kTaskColumns));
  const int64_t width = std::max<int64_t>((wanted + 31) / 32, 1) * 32;
  parallel_for((p.columns + width - 1) / width, [&](int64_t task) {
    run(p, task * width, std::min((task + 1) * width, p.columns));
  });
}

}  // namespace

void multiply(const Product& product) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return multiply_with<16>(product, run_avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return multiply_with<8>(product, run_avx2);
#endif
  multiply_with<4>(product, run_portable);
}

}  // namespace tpu::cpu_kernels
