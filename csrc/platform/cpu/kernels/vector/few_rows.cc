// When a few rows meet a large matrix, as in decoding, the limit is the speed of memory.
#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/vector/kernels.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

constexpr int64_t kPrefetchBytes = 2048;
constexpr int kTileColumns = 4;

// What the lanes of the matrix hold.
enum class Form : uint8_t {
  Single,
  // Two bfloat16, as those of the rows do.
  Pairs,
  // Two bfloat16, which a shift and a mask take apart more cheaply than they are widened in order.
  // So each row has a vector of its even elements, then one of its odd ones, and so on.
  Interleaved
};

Floats half_of(Floats pairs, int half) {
  const auto bits = reinterpret_cast<Ints>(pairs);
  return reinterpret_cast<Floats>(half == 0 ? bits << 16 : bits & ~0xffff);
}

// Dot products of kRows rows with kTileColumns columns of a transposed matrix.
template <int kRows, Form kForm, class Element>
[[gnu::flatten]] void dot_tile(const Product& p, const Element* matrix, int64_t row,
                               int64_t column) {
  constexpr int kHalves = kForm == Form::Interleaved ? 2 : 1;
  const int64_t columns = std::min<int64_t>(kTileColumns, p.columns - column);
  const float* x = static_cast<const float*>(p.a.data) + row * p.a.stride;
  std::array<const Element*, kTileColumns> weights;
  unroll<kTileColumns>([&](int c) {
    weights[c] = matrix + (column + std::min<int64_t>(c, columns - 1)) * p.b.stride;
  });
  std::array<std::array<Floats, kTileColumns>, kRows> sums{};
  const auto add = [&](int64_t k, auto... lanes) {
    unroll<kHalves>([&](int half) {
      std::array<Floats, kRows> left;
      unroll<kRows>([&](int r) {
        left[r] = load(x + r * p.a.stride + kHalves * k + half * kLanes, lanes...);
      });
      unroll<kTileColumns>([&](int c) {
        Floats right = load(weights[c] + k, lanes...);
        if constexpr (kHalves > 1) right = half_of(right, half);
        unroll<kRows>([&](int r) {
          sums[r][c] = multiply_add<kForm == Form::Pairs>(left[r], right, sums[r][c]);
        });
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
  unroll<kRows>([&](int r) {
    const std::array totals = add_lanes_of_four(sums[r]);
    float* result = p.result + (row + r) * p.columns + column;
    unroll<kTileColumns>([&](int c) {
      if (columns == kTileColumns || c < columns) result[c] = totals[c];
    });
  });
}

template <Form kForm, class Element>
void dot_columns(const Product& p, const Element* matrix, int64_t first, int64_t last) {
  // As many as leave registers for the operands.
  constexpr int kTileRows = kLanes == 16 ? 4 : kForm == Form::Interleaved ? 2 : 3;
  for (int64_t column = first; column < last; column += kTileColumns) {
    int64_t row = 0;
    for (; row + kTileRows <= p.rows; row += kTileRows)
      dot_tile<kTileRows, kForm>(p, matrix, row, column);
    for (; row + 2 <= p.rows; row += 2) dot_tile<2, kForm>(p, matrix, row, column);
    if (row < p.rows) dot_tile<1, kForm>(p, matrix, row, column);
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

void multiply_columns(const Product& p, Form form, int64_t first, int64_t last) {
  const auto* pairs = static_cast<const float*>(p.b.data);
  if (form == Form::Interleaved) return dot_columns<Form::Interleaved>(p, pairs, first, last);
  if (kLanes == 16 && form == Form::Pairs) return dot_columns<Form::Pairs>(p, pairs, first, last);
  with_elements(p.b, [&](const auto* matrix) {
    if (p.b.transposed) return dot_columns<Form::Single>(p, matrix, first, last);
    int64_t k = 0;
    for (; k + 4 <= p.depth; k += 4) add_rows<4>(p, matrix, k, first, last);
    for (; k < p.depth; ++k) add_rows<1>(p, matrix, k, first, last);
  });
}

// Gives the rows as float32, in the order that `form` needs.
Matrix widened_rows(const Product& p, Form form, float* room) {
  with_elements(p.a, [&](const auto* x) {
    for (float* row = room; row != room + p.rows * p.depth; row += p.depth, x += p.a.stride) {
      if (form != Form::Interleaved) copy(x, p.depth, row);
      for (int64_t k = 0; form == Form::Interleaved && k < p.depth; k += 2 * kLanes) {
        const Floats first = load(x + k), second = load(x + k + kLanes);
        store(row + k, evens(first, second));
        store(row + k + kLanes, odds(first, second));
      }
    }
  });
  return {room, p.depth};
}

}  // namespace

void multiply_few_rows(Product p, bool pairs) {
  const bool interleaves =
      p.b.bfloat16 && p.b.transposed && p.depth % (2 * kLanes) == 0 && p.b.stride % 2 == 0;
  const Form form = pairs ? Form::Pairs : interleaves ? Form::Interleaved : Form::Single;
  const bool widens = p.a.bfloat16 || interleaves;
  const Scratch wide(widens ? p.rows * p.depth : 0);
  if (widens) p.a = widened_rows(p, form, wide.data());
  if (interleaves) {
    p.depth /= 2;
    p.b.stride /= 2;
  }
  constexpr int64_t kLeastSharedElements = 1 << 14;
  if (p.depth * p.columns < kLeastSharedElements) return multiply_columns(p, form, 0, p.columns);
  // Each thread gets equally many tasks, which are long enough for memory to stream.
  constexpr int64_t kTaskElements = 1 << 19, kTaskColumns = 2048;
  const int64_t share = divide_up(p.columns, thread_count());
  const int64_t tasks =
      1 + (p.b.transposed ? share * p.depth / kTaskElements : share / kTaskColumns);
  const int64_t width = round_up(divide_up(share, tasks), 16);
  parallel_for(divide_up(p.columns, width), [&](int64_t task) {
    multiply_columns(p, form, task * width, std::min((task + 1) * width, p.columns));
  });
}

}  // namespace tpu::cpu_kernels::TPU_ISA
