#include "platform/cpu/kernels/vector/tile.h"

#include <unistd.h>

#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

// With these, the panels take half of an L2 cache of the size that goes with the instruction set.
constexpr int64_t kBlockDepth = 384, kBlockColumns = (kLanes == 16 ? 7 : 8) * kPanelColumns;
constexpr int64_t kBlockRows = 1024;

template <class Element>
[[gnu::flatten]] void fill_from_rows(const Panels& panels, const Element* source, int64_t stride) {
  for (int64_t k = 0; k < panels.depth; ++k, source += stride) {
    float* panel = panels.at(k, 0);
    for (int64_t first = 0; first < panels.columns; first += kPanelColumns) {
      unroll<kPanelVectors>([&](int i) {
        const int64_t column = first + i * kLanes;
        __builtin_prefetch(source + 4 * stride + column);
        store(panel + i * kLanes, load(source + column, first_lanes(panels.columns - column)));
      });
      panel += panels.depth * kPanelColumns;
    }
  }
}

template <class Element>
[[gnu::flatten]] void fill_from_columns(const Panels& panels, const Element* source,
                                        int64_t stride) {
  for (int64_t column = 0; column < panels.columns; column += kLanes) {
    const int64_t count = panels.columns - column;
    for (int64_t k = 0; k < panels.depth; k += kLanes) {
      const Lanes lanes = first_lanes(panels.depth - k);
      std::array<Floats, kLanes> square;
      unroll<kLanes>([&](int i) {
        const Element* run = source + (column + i) * stride + k;
        __builtin_prefetch(run + kLanes * stride, 0, 2);
        square[i] = load(run, i < count ? lanes : 0);
      });
      transpose(square);
      float* destination = panels.at(k, column);
      unroll<kLanes>([&](int i) {
        if (k + i < panels.depth) store(destination + i * kPanelColumns, square[i]);
      });
    }
  }
}

template <int kVectors, bool kPairs>
[[gnu::flatten]] void tile(const Strip& strip, const float* panel, int64_t depth,
                           const Sums& sums) {
  std::array<const float*, kStripRows> rows;
  std::array<std::array<Floats, kVectors>, kStripRows> totals;
  unroll<kStripRows>([&](int r) {
    // A short strip repeats its last row.
    rows[r] = strip.data + std::min<int64_t>(r, strip.rows - 1) * strip.row_stride;
    unroll<kVectors>([&](int v) {
      totals[r][v] = Floats{};
      __builtin_prefetch(sums.data + r * sums.stride + v * kLanes);
    });
  });
  const int64_t step = strip.depth_stride;
  for (int64_t k = 0; k < depth * step; k += step, panel += kPanelColumns) {
    std::array<Floats, kVectors> right;
    unroll<kVectors>([&](int v) { right[v] = load(panel + v * kLanes); });
    unroll<kStripRows>([&](int r) {
      const Floats left = splat(rows[r][k]);
      unroll<kVectors>(
          [&](int v) { totals[r][v] = multiply_add<kPairs>(left, right[v], totals[r][v]); });
    });
  }
  float* const destination = sums.data;
  const int64_t stride = sums.stride;
  const bool started = sums.started;
  unroll<kStripRows>([&](int r) {
    unroll<kVectors>([&](int v) {
      float* place = destination + r * stride + v * kLanes;
      store(place, started ? load(place) + totals[r][v] : totals[r][v]);
    });
  });
}

// The start and size of one of `parts` nearly equal parts of `total`, cut at multiples of `unit`.
std::pair<int64_t, int64_t> part_of(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  const auto start = [&](int64_t i) {
    return std::min(divide_up(divide_up(total, unit) * i, parts) * unit, total);
  };
  return {start(index), start(index + 1) - start(index)};
}

}  // namespace

void Panels::fill(const Matrix& source) const {
  with_elements(source, [&](const auto* elements) {
    source.transposed ? fill_from_columns(*this, elements, source.stride)
                      : fill_from_rows(*this, elements, source.stride);
  });
}

bool Strip::is_in_place(const Matrix& source) {
  // Rows a whole number of pages apart share one set of the L1 cache.
  static const bool set_has_room = sysconf(_SC_LEVEL1_DCACHE_ASSOC) > kStripRows + 2;
  return !source.bfloat16 && !source.transposed && (set_has_room || source.stride % 1024 != 0);
}

Strip Strip::of(const Matrix& source, int64_t rows, int64_t depth, float* room) {
  if (is_in_place(source)) return {static_cast<const float*>(source.data), rows, source.stride, 1};
  const int64_t stride = floats(depth) / kStripRows;
  with_elements(source, [&](const auto* elements) {
    if (source.transposed) {
      const Lanes lanes = first_lanes(rows);
      for (int64_t k = 0; k < depth; ++k, elements += source.stride) {
        __builtin_prefetch(elements + 2 * kLanes, 0, 2);
        store(room + k * kStripRows, load(elements, lanes));
      }
    } else {
      for (int64_t r = 0; r < rows; ++r)
        copy(elements + r * source.stride, depth, room + r * stride);
    }
  });
  return source.transposed ? Strip{room, rows, 1, kStripRows} : Strip{room, rows, stride, 1};
}

void multiply_tile(const Strip& strip, const Panels& panels, int64_t column, int64_t depth,
                   const Sums& sums, bool pairs) {
  constexpr bool kPairs = kLanes == 16;
  static constexpr std::array kTiles = {tile<1, false>,  tile<2, false>,  tile<3, false>,
                                        tile<1, kPairs>, tile<2, kPairs>, tile<3, kPairs>};
  const int64_t vectors = std::min(divide_up(panels.columns - column, kLanes), kPanelVectors);
  kTiles[(pairs ? kPanelVectors : 0) + vectors - 1](
      strip, panels.at(0, column), depth, {sums.data + column, sums.stride, sums.started});
}

void Block::for_each(int64_t batch, int64_t rows, int64_t depth, int64_t columns,
                     const std::function<void(const Block&)>& visit, bool copies_strips) {
  constexpr int64_t kLeastSharedWork = 1 << 20;
  const int64_t threads = batch * rows * depth * columns < kLeastSharedWork ? 1 : thread_count();
  // Narrower blocks are deeper and pass less often over their sums, but more often over the strips.
  const bool is_narrow = kLanes == 8 && depth > kBlockDepth && !copies_strips;
  int64_t down = divide_up(rows, kBlockRows),
          across = divide_up(columns, kBlockColumns / (is_narrow ? 2 : 1));
  // A few blocks are cut further until each thread gets as many. A cut across the longer side
  // makes the threads copy less twice.
  while (batch * down * across < 8 * threads && batch * down * across % threads != 0)
    ++(rows / down > columns / across ? down : across);
  down = std::min(down, divide_up(rows, kStripRows));
  across = std::min(across, divide_up(columns, kLanes));
  // Whole panels are the faster, unless they leave the threads with very unequal shares.
  const int64_t unit =
      columns >= 8 * threads * kPanelColumns || columns % (across * kPanelColumns) == 0
          ? kPanelColumns
          : kLanes;
  const auto visit_number = [&](int64_t number) {
    const auto [top, height] = part_of(rows, kStripRows, down, number % down);
    const auto [left, width] = part_of(columns, unit, across, number / down % across);
    if (width > 0) visit({number / down / across, top, height, left, width});
  };
  parallel_for(batch * down * across, visit_number, /*worth_sharing=*/threads > 1);
}

void multiply_block(const Block& block, const Matrix& a, int64_t depth, const BlockEnds& ends,
                    bool pairs) {
  // Narrow blocks have room to be deep, which keeps the left matrix streaming.
  const int64_t stride = round_up(block.columns, kPanelColumns);
  const int64_t step =
      part_of(depth, kLanes, divide_up(depth, kBlockDepth * kBlockColumns / stride), 0).second;
  const Scratch panel_room(Panels::floats(step, block.columns)), strip_room(Strip::floats(step));
  const Scratch sum_room((step < depth ? round_up(block.rows, kStripRows) : kStripRows) * stride);
  for (int64_t k = 0; k < depth; k += step) {
    const Panels panels{panel_room.data(), std::min(step, depth - k), block.columns};
    const bool last = k + step >= depth;
    ends.fill(panels, k);
    for (int64_t row = 0; row < block.rows; row += kStripRows) {
      const int64_t rows = std::min(kStripRows, block.rows - row);
      const Strip strip =
          Strip::of(a.from(block.first_row + row, k), rows, panels.depth, strip_room.data());
      const Sums sums{sum_room.data() + (step < depth ? row * stride : 0), stride, k > 0};
      for (int64_t column = 0; column < block.columns; column += kPanelColumns) {
        if (last) ends.prepare(row, rows, column);
        multiply_tile(strip, panels, column, panels.depth, sums, pairs);
      }
      for (int64_t r = 0; last && r < rows; ++r) ends.finish(row + r, sums.data + r * stride);
    }
  }
}

}  // namespace tpu::cpu_kernels::TPU_ISA
