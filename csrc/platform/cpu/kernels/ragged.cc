#include "platform/cpu/kernels/ragged.h"

#include <algorithm>
#include <vector>

#include "platform/cpu/kernels/parallel.h"

namespace tpu::cpu_kernels {
namespace {

using Part = std::function<Product(int64_t group, int64_t first, int64_t count)>;

// A group with a large share of the work gets all the threads. The others get one each.
void multiply_parts(std::span<const int32_t> sizes, int64_t total, const Part& part) {
  std::vector<Product> small;
  for (int64_t group = 0, first = 0; group < std::ssize(sizes); ++group) {
    const int64_t count = std::clamp<int64_t>(sizes[group], 0, total - first);
    const Product product = part(group, first, count);
    first += count;
    if (4 * thread_count() * count > total) {
      vector_kernels().multiply(product);
    } else if (product.rows > 0) {
      small.push_back(product);
    }
  }
  parallel_for(std::ssize(small), [&](int64_t i) { vector_kernels().multiply(small[i]); });
}

}  // namespace

void multiply_groups_of_rows(const Product& p, std::span<const int32_t> sizes) {
  multiply_parts(sizes, p.rows, [&](int64_t group, int64_t first, int64_t count) {
    return Product{p.a.from(first, 0),
                   p.b.advanced(group * p.depth * p.columns),
                   p.result + first * p.columns,
                   count,
                   p.depth,
                   p.columns};
  });
}

void multiply_groups_of_depth(const Product& p, std::span<const int32_t> sizes) {
  multiply_parts(sizes, p.depth, [&](int64_t group, int64_t first, int64_t count) {
    return Product{p.a.from(0, first),
                   p.b.from(first, 0),
                   p.result + group * p.rows * p.columns,
                   p.rows,
                   count,
                   p.columns};
  });
}

void multiply_packed_groups(PackedProduct p, int64_t scales, std::span<const int32_t> sizes) {
  int64_t left = p.rows;
  for (const int32_t size : sizes) {
    p.rows = std::clamp<int64_t>(size, 0, left);
    if (p.rows > 0) vector_kernels().multiply_packed(p);
    left -= p.rows;
    p.x = p.x.advanced(p.rows * p.depth);
    p.result += p.rows * p.columns;
    p.codes = p.codes.advanced(p.columns * p.depth * p.bits / 8);
    p.scales = p.scales.advanced(scales);
    p.offsets = p.offsets.advanced(scales);
  }
  std::fill_n(p.result, left * p.columns, 0);
}

}  // namespace tpu::cpu_kernels
