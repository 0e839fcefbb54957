#pragma once

#include <bit>
#include <vector>

#include "ir/node.h"

namespace tpu::shapes {

// A map from nodes to positions, by open addressing. Every cut fills one, and std::unordered_map
// would allocate for each node.
class NodePositions {
 public:
  // -1 if it is not there.
  int32_t find(const ir::Node* node) const { return cells_[cell_of(node)].position; }

  size_t size() const { return count_; }
  // While it is empty.
  void reserve(size_t count) { cells_.resize(std::max(cells_.size(), std::bit_ceil(2 * count))); }

  void insert(const ir::Node* node, int32_t position) {
    if (2 * ++count_ > cells_.size()) grow();
    cells_[cell_of(node)] = {node, position};
  }

 private:
  struct Cell {
    const ir::Node* node = nullptr;
    int32_t position = -1;
  };

  size_t cell_of(const ir::Node* node) const {
    const size_t last = cells_.size() - 1;
    size_t cell = reinterpret_cast<uintptr_t>(node) * 0x9e3779b97f4a7c15 >> 32 & last;
    while (cells_[cell].node != node && cells_[cell].node != nullptr) cell = (cell + 1) & last;
    return cell;
  }

  void grow() {
    // A trace that outgrows the first table is seldom small.
    const size_t size = std::max<size_t>(4 * cells_.size(), 512);
    for (const Cell& cell : std::exchange(cells_, std::vector<Cell>(size))) {
      if (cell.node != nullptr) cells_[cell_of(cell.node)] = cell;
    }
  }

  std::vector<Cell> cells_{32};
  size_t count_ = 0;
};

}  // namespace tpu::shapes
