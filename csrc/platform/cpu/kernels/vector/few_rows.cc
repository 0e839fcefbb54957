// When a few rows meet a large matrix, as in decoding, the limit is the speed of memory.
#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/streaming.h"
#include "platform/cpu/kernels/vector/kernels.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

constexpr int64_t kLine = 64;
constexpr int kTileColumns = 4;
constexpr int64_t kLeastSharedElements = 1 << 14;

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

// The columns of a transposed matrix that one tile has. Several tiles may pass over them, and those
// share the work of fetching the next ones. These two are the ways to choose them.
//
// Neighbours, whose results are stored together, and which are fetched as one run of memory.
template <class Element>
class Neighbours {
 public:
  Neighbours(const Product& p, int64_t number, int64_t row, int64_t rows)
      : first_(number * kTileColumns),
        count_(std::min<int64_t>(kTileColumns, p.columns - first_)),
        step_(divide_up(kStepBytes * rows, p.rows)) {
    constexpr int64_t kPrefetchBytes = 2048;
    const int64_t tile_bytes = kTileColumns * p.b.stride * sizeof(Element);
    ahead_ = static_cast<const char*>(p.b.data) + (number + 1) * tile_bytes + kPrefetchBytes +
             tile_bytes * row / p.rows;
  }

  int64_t operator[](int c) const { return first_ + std::min<int64_t>(c, count_ - 1); }
  void prefetch(const auto& /*weights*/, int64_t /*k*/) {
    unroll<divide_up(kStepBytes, kLine)>([&](int line) {
      if (line * kLine < step_) __builtin_prefetch(ahead_ + line * kLine);
    });
    ahead_ += step_;
  }
  void store(float* row, const std::array<float, kTileColumns>& totals) const {
    unroll<kTileColumns>([&](int c) {
      if (count_ == kTileColumns || c < count_) row[first_ + c] = totals[c];
    });
  }

 private:
  static constexpr int64_t kStepBytes = kTileColumns * kLanes * sizeof(Element);
  int64_t first_, count_, step_;
  const char* ahead_;
};

// One column of each quarter of the matrix. A core reads several runs of memory much faster than
// one, but the tile takes more instructions.
template <class Element, bool kBypassesCaches>
class FarApart {
 public:
  FarApart(const Product& p, int64_t number, int64_t row, int64_t rows)
      : step_(divide_up(kLine * rows, p.rows)) {
    constexpr int64_t kPrefetchBytes = 512, kElementBytes = sizeof(Element);
    ahead_ = p.b.stride * kElementBytes * (row + p.rows - rows) / p.rows + kPrefetchBytes;
    unroll<kTileColumns>([&](int c) {
      const int64_t column = number + c * divide_up(p.columns, kTileColumns);
      columns_[c] = column < p.columns ? column : number;
    });
  }

  int64_t operator[](int c) const { return columns_[c]; }
  void prefetch(const auto& weights, int64_t k) {
    if (k * sizeof(Element) % kLine != 0) return;
    unroll<kTileColumns>([&](int c) {
      __builtin_prefetch(reinterpret_cast<const char*>(weights[c]) + ahead_, 0,
                         kBypassesCaches ? 0 : 3);
    });
    ahead_ += step_;
  }
  void store(float* row, const std::array<float, kTileColumns>& totals) const {
    unroll<kTileColumns>([&](int c) { row[columns_[c]] = totals[c]; });
  }

 private:
  std::array<int64_t, kTileColumns> columns_;
  int64_t step_, ahead_;
};

// Dot products of kRows rows with the columns of one tile. One that lacks a column repeats another.
template <int kRows, Form kForm, class Columns, class Element>
[[gnu::flatten]] void dot_tile(const Product& p, const Element* matrix, int64_t row,
                               int64_t number) {
  constexpr int kHalves = kForm == Form::Interleaved ? 2 : 1;
  Columns columns(p, number, row, kRows);
  const float* x = static_cast<const float*>(p.a.data) + row * p.a.stride;
  std::array<const Element*, kTileColumns> weights;
  unroll<kTileColumns>([&](int c) { weights[c] = matrix + columns[c] * p.b.stride; });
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
  int64_t k = 0;
  for (; k + kLanes <= p.depth; k += kLanes) {
    columns.prefetch(weights, k);
    add(k);
  }
  if (k < p.depth) add(k, first_lanes(p.depth - k));
  unroll<kRows>(
      [&](int r) { columns.store(p.result + (row + r) * p.columns, add_lanes_of_four(sums[r])); });
}

template <Form kForm, class Columns, class Element>
void dot_tiles(const Product& p, const Element* matrix, int64_t first, int64_t last) {
  // As many as leave registers for the operands.
  constexpr int kTileRows = kLanes == 16 ? 4 : kForm == Form::Interleaved ? 2 : 3;
  for (int64_t number = first; number < last; ++number) {
    int64_t row = 0;
    for (; row + kTileRows <= p.rows; row += kTileRows)
      dot_tile<kTileRows, kForm, Columns>(p, matrix, row, number);
    for (; row + 2 <= p.rows; row += 2) dot_tile<2, kForm, Columns>(p, matrix, row, number);
    if (row < p.rows) dot_tile<1, kForm, Columns>(p, matrix, row, number);
  }
}

template <Form kForm, class Element>
void dot_columns(const Product& p, const Element* matrix) {
  const int64_t tiles = divide_up(p.columns, kTileColumns);
  auto* run = dot_tiles<kForm, Neighbours<Element>, Element>;
  if (p.depth * p.columns < kLeastSharedElements) return run(p, matrix, 0, tiles);
  constexpr int64_t kWeightBytes = kForm == Form::Single ? sizeof(Element) : 2;
  if (4 * p.rows <= kLanes * kWeightBytes) {
    run = should_bypass_caches(matrix, p.depth * p.columns * sizeof(Element))
              ? dot_tiles<kForm, FarApart<Element, true>, Element>
              : dot_tiles<kForm, FarApart<Element, false>, Element>;
  }
  // Tasks are short, so that no thread waits long for one that has come late.
  const int64_t count =
      std::min(round_up(divide_up(kLeastSharedElements / 2, kTileColumns * p.depth), 4),
               divide_up(tiles, thread_count()));
  parallel_for(divide_up(tiles, count), [&](int64_t task) {
    run(p, matrix, task * count, std::min((task + 1) * count, tiles));
  });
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

template <class Element>
void add_all_rows(const Product& p, const Element* matrix) {
  constexpr int64_t kTaskColumns = 2048;
  const bool is_shared = p.depth * p.columns >= kLeastSharedElements;
  const int64_t share = divide_up(p.columns, is_shared ? thread_count() : 1);
  const int64_t width = round_up(divide_up(share, 1 + share / kTaskColumns), 16);
  const auto add_columns = [&](int64_t task) {
    const int64_t first = task * width, last = std::min(first + width, p.columns);
    int64_t k = 0;
    for (; k + 4 <= p.depth; k += 4) add_rows<4>(p, matrix, k, first, last);
    for (; k < p.depth; ++k) add_rows<1>(p, matrix, k, first, last);
  };
  parallel_for(divide_up(p.columns, width), std::cref(add_columns), is_shared);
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
  const auto* words = static_cast<const float*>(p.b.data);
  if (form == Form::Interleaved) return dot_columns<Form::Interleaved>(p, words);
  if constexpr (kLanes == 16) {
    if (form == Form::Pairs) return dot_columns<Form::Pairs>(p, words);
  }
  with_elements(p.b, [&](const auto* matrix) {
    p.b.transposed ? dot_columns<Form::Single>(p, matrix) : add_all_rows(p, matrix);
  });
}

}  // namespace tpu::cpu_kernels::TPU_ISA
