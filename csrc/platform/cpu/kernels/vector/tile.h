// The parts of a large product, after Goto and van de Geijn, "Anatomy of high-performance matrix
// multiplication" (2008). A block of the right matrix is copied into panels that stay in the L2
// cache; strips of the left one pass over them, with a tile of the sums in registers.
#pragma once

#include <functional>

#include "platform/cpu/kernels/vector/kernels.h"

namespace tpu::cpu_kernels::TPU_ISA {

inline constexpr int64_t kStripRows = kLanes == 16 ? 8 : 4;
inline constexpr int64_t kPanelVectors = 3, kPanelColumns = kPanelVectors * kLanes;

// [depth, columns] as consecutive matrices of [depth, kPanelColumns].
struct Panels {
  float* data;
  int64_t depth, columns;

  static int64_t floats(int64_t depth, int64_t columns) {
    return depth * round_up(columns, kPanelColumns);
  }
  float* at(int64_t k, int64_t column) const {
    return data + (column / kPanelColumns * depth + k) * kPanelColumns + column % kPanelColumns;
  }
  void fill(const Matrix& source) const;
};

// Up to kStripRows rows of float32.
struct Strip {
  const float* data;
  int64_t rows, row_stride, depth_stride;

  // Where they lie if that is as fast, or else copied to `room`, of floats(depth).
  static bool is_in_place(const Matrix& source);
  static Strip of(const Matrix& source, int64_t rows, int64_t depth, float* room);
  static int64_t floats(int64_t depth) { return kStripRows * (round_up(depth, kLanes) + kLanes); }
};

// Sums of kStripRows rows, and whole vectors of columns.
struct Sums {
  float* data;
  int64_t stride;
  bool started = false;  // Whether they are added to.
};

// The strip times the first `depth` rows of the panel that starts at `column`.
void multiply_tile(const Strip& strip, const Panels& panels, int64_t column, int64_t depth,
                   const Sums& sums, bool pairs = false);

// A range of the rows and the columns of a product, for one thread.
struct Block {
  int64_t batch, first_row, rows, first_column, columns;

  // Calls visit for each block of a product, on all threads.
  static void for_each(int64_t batch, int64_t rows, int64_t depth, int64_t columns,
                       const std::function<void(const Block&)>& visit, bool copies_strips = true);
};

// What varies between products and convolutions. Rows and columns count from the block's first.
class BlockEnds {
 public:
  virtual void fill(const Panels& panels, int64_t first_k) const = 0;
  // Fetches the memory that `finish` will touch for one panel.
  virtual void prepare(int64_t row, int64_t rows, int64_t column) const = 0;
  virtual void finish(int64_t row, const float* sums) const = 0;

 protected:
  ~BlockEnds() = default;
};

// `a` is the whole left matrix.
void multiply_block(const Block& block, const Matrix& a, int64_t depth, const BlockEnds& ends,
                    bool pairs = false);

inline void prefetch_panel_row(const float* first) {
  for (int64_t i = 0; i < kPanelColumns; i += 16) __builtin_prefetch(first + i, 0, 2);
}

}  // namespace tpu::cpu_kernels::TPU_ISA
