// When a few rows meet a large matrix, as in decoding, the limit is the speed of memory.
#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/vector/kernels.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

constexpr int64_t kPrefetchBytes = 2048;
constexpr int kTileRows = kLanes / 4, kTileColumns = 4;

// Dot products of kRows rows with kTileColumns columns of a transposed matrix.
template <int kRows, bool kPairs, class Element>
[[gnu::flatten]] void dot_tile(const Product& p, const Element* matrix, int64_t row,
                               int64_t column) {
  const int64_t columns = std::min<int64_t>(kTileColumns, p.columns - column);
  const float* x = static_cast<const float*>(p.a.data) + row * p.a.stride;
  std::array<const Element*, kTileColumns> weights;
  unroll<kTileColumns>([&](int c) {
    weights[c] = matrix + (column + std::min<int64_t>(c, columns - 1)) * p.b.stride;
  });
  std::array<Floats, size_t{kRows} * kTileColumns> sums{};
  const auto add = [&](int64_t k, auto... lanes) {
    std::array<Floats, kTileColumns> right;
    unroll<kTileColumns>([&](int c) { right[c] = load(weights[c] + k, lanes...); });
    unroll<kRows>([&](int r) {
      const Floats left = load(x + r * p.a.stride + k, lanes...);
      unroll<kTileColumns>([&](int c) {
        Floats& sum = sums[r * kTileColumns + c];
        sum = multiply_add<kPairs>(left, right[c], sum);
      });
    });
  };
  // Memory streams fastest in order, so what lies ahead is fetched as one run. The tiles that pass
  // over the same columns share that work.
  constexpr int64_t kLine = 64, kStepBytes = kTileColumns * kLanes * sizeof(Element);
  const int64_t tile_bytes = kTileColumns * p.b.stride * sizeof(Element);
  const int64_t step = divide_up(kStepBytes * kRows, p.rows);
  const char* ahead = reinterpret_cast<const char*>(weights[0]) + tile_bytes + kPrefetchBytes +
                      tile_bytes * row / p.rows;
  int64_t k = 0;
  for (; k + kLanes <= p.depth; k += kLanes, ahead += step) {
    unroll<divide_up(kStepBytes, kLine)>([&](int line) {
      if (line * kLine < step) __builtin_prefetch(ahead + line * kLine);
    });
    add(k);
  }
  if (k < p.depth) add(k, first_lanes(p.depth - k));
  const Floats totals = add_lanes(sums);
  unroll<kRows>([&](int r) {
    store(p.result + (row + r) * p.columns + column - r * kTileColumns, totals,
          first_lanes(columns) << r * kTileColumns);
  });
}

template <bool kPairs, class Element>
void dot_columns(const Product& p, const Element* matrix, int64_t first, int64_t last) {
  for (int64_t column = first; column < last; column += kTileColumns) {
    int64_t row = 0;
    for (; row + kTileRows <= p.rows; row += kTileRows)
      dot_tile<kTileRows, kPairs>(p, matrix, row, column);
    if constexpr (kTileRows > 2) {
      for (; row + 2 <= p.rows; row += 2) dot_tile<2, kPairs>(p, matrix, row, column);
    }
    for (; row < p.rows; ++row) dot_tile<1, kPairs>(p, matrix, row, column);
  }
}

// Adds kDepth rows of the matrix, scaled, to the result.
template <int kDepth, class Element>
[[gnu::flatten]] void add_rows(const Product& p, const Element* matrix, int64_t k, int64_t first,
                               int64_t last) {
  const int64_t stride = p.b.stride;
  const Element* weights = matrix + k * stride;
  for (int64_t row = 0; row < p.rows; ++row) {
    std::array<float, kDepth> x;
    std::copy_n(static_cast<const float*>(p.a.data) + row * p.a.stride + k, kDepth, x.begin());
    float* y = p.result + row * p.columns;
    const auto add = [&](int64_t column, auto... lanes) {
      Floats sum = k == 0 ? Floats{} : load(y + column, lanes...);
      unroll<kDepth>([&](int d) {
        __builtin_prefetch(weights + (d + kDepth) * stride + column);
        sum += x[d] * load(weights + d * stride + column, lanes...);
      });
      store(y + column, sum, lanes...);
    };
    int64_t column = first;
    for (; column + kLanes <= last; column += kLanes) add(column);
    if (column < last) add(column, first_lanes(last - column));
  }
}

void multiply_columns(const Product& p, bool pairs, int64_t first, int64_t last) {
  if (pairs) return dot_columns<kLanes == 16>(p, static_cast<const float*>(p.b.data), first, last);
  with_elements(p.b, [&](const auto* matrix) {
    if (p.b.transposed) return dot_columns<false>(p, matrix, first, last);
    int64_t k = 0;
    for (; k + 4 <= p.depth; k += 4) add_rows<4>(p, matrix, k, first, last);
    for (; k < p.depth; ++k) add_rows<1>(p, matrix, k, first, last);
  });
}

}  // namespace

void multiply_few_rows(Product p, bool pairs) {
  const Scratch wide(p.a.bfloat16 ? p.rows * p.depth : 0);
  if (p.a.bfloat16) {
    for (int64_t row = 0; row < p.rows; ++row) {
      copy(static_cast<const BFloat16*>(p.a.data) + row * p.a.stride, p.depth,
           wide.data() + row * p.depth);
    }
    p.a = {wide.data(), p.depth};
  }
  constexpr int64_t kLeastSharedElements = 1 << 14;
  if (p.depth * p.columns < kLeastSharedElements) return multiply_columns(p, pairs, 0, p.columns);
  // Each thread gets equally many tasks, which are long enough for memory to stream.
  constexpr int64_t kTaskElements = 1 << 19, kTaskColumns = 2048;
  const int64_t share = divide_up(p.columns, thread_count());
  const int64_t tasks =
      1 + (p.b.transposed ? share * p.depth / kTaskElements : share / kTaskColumns);
  const int64_t width = round_up(divide_up(share, tasks), 16);
  parallel_for(divide_up(p.columns, width), [&](int64_t task) {
    multiply_columns(p, pairs, task * width, std::min((task + 1) * width, p.columns));
  });
}

}  // namespace tpu::cpu_kernels::TPU_ISA
