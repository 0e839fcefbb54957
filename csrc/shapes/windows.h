// The ops that treat an axis as space: convolutions, pools, and the gathers that resample.
#pragma once

#include <set>

#include "shapes/symbols.h"

namespace tpu::shapes {

// Whether a pool's one window is all of an axis. Then its size is no part of the structure.
inline bool is_global(const ir::Slide& slide, int64_t length) {
  return slide.size == length && slide.dilation == 1 && slide.low == 0;
}

// Those of a trace that slide along sizes that vary.
struct Windows {
  Windows(const Trace& trace, const Symbols& symbols);

  // Their multiplications, as a sum of products of terms.
  std::vector<Numbers> work;
  // The symbols that they slide along; and the free ones that those and their work depend on.
  std::set<Term> along, sizes;
  // The most axes that vary in any one window.
  int64_t rank = 0;
};

}  // namespace tpu::shapes
