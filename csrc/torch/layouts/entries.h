// The stored entries of a sparse tensor, whatever its layout.
#pragma once

#include <ATen/core/Tensor.h>

namespace tpu::device::layouts {

struct Entries {
  at::Tensor indices;  // [sparse dimensions, entries], with those of a batch counted in.
  at::Tensor values;   // [entries, dense dimensions...]

  // In the order in which they are stored. Blocks are taken apart.
  explicit Entries(const at::Tensor& sparse);
};

inline bool is_dense(const at::Tensor& x) { return x.layout() == c10::kStrided; }
inline bool has_blocks(const at::Tensor& x) {
  return x.layout() == c10::kSparseBsr || x.layout() == c10::kSparseBsc;
}
// A tensor with the indices of `model`, which has no blocks, and a value for each of its entries.
at::Tensor with_values(const at::Tensor& model, const at::Tensor& values);

}  // namespace tpu::device::layouts
