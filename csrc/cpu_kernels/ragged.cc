#include "cpu_kernels/ragged.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <c10/core/InferenceMode.h>

#include "cpu_kernels/matmul.h"
#include "cpu_kernels/parallel.h"

namespace tpu::cpu_kernels {
namespace {

// Up to here a group is bound by reading its matrix, which PyTorch's product would first repack.
constexpr int64_t kFewRows = 24;

struct Rows {
  int64_t group, first, count;
};

template <class Element>
void multiply_few(const RaggedProduct& p, const Rows& rows) {
  const Element* a = static_cast<const Element*>(p.a) + rows.first * p.depth;
  const std::vector<float> wide(a, a + rows.count * p.depth);
  std::vector<float> sums(rows.count * p.columns);
  multiply({.rows = wide.data(),
            .matrix = static_cast<const Element*>(p.b) + rows.group * p.depth * p.columns,
            .result = sums.data(),
            .row_count = rows.count,
            .depth = p.depth,
            .columns = p.columns,
            .bfloat16 = p.bfloat16,
            .transposed = p.transposed});
  std::ranges::copy(sums, static_cast<Element*>(p.result) + rows.first * p.columns);
}

void multiply_many(const RaggedProduct& p, const Rows& rows) {
  const c10::InferenceMode no_autograd;
  const auto matrix = [&](const void* all, int64_t first, int64_t height, int64_t width) {
    auto* start =
        static_cast<std::byte*>(const_cast<void*>(all)) + first * width * (p.bfloat16 ? 2 : 4);
    return at::from_blob(start, {height, width}, p.bfloat16 ? c10::kBFloat16 : c10::kFloat);
  };
  const at::Tensor a = matrix(p.a, rows.first, rows.count, p.depth);
  if (!p.by_rows) {
    at::Tensor result = matrix(p.result, rows.group * p.depth, p.depth, p.columns);
    at::cpu::mm_out(result, a.t(), matrix(p.b, rows.first, rows.count, p.columns));
    return;
  }
  at::Tensor result = matrix(p.result, rows.first, rows.count, p.columns);
  at::cpu::mm_out(result, a,
                  p.transposed ? matrix(p.b, rows.group * p.columns, p.columns, p.depth).t()
                               : matrix(p.b, rows.group * p.depth, p.depth, p.columns));
}

}  // namespace

void multiply_ragged(const RaggedProduct& product) {
  std::vector<Rows> few;
  for (int64_t group = 0, first = 0; group < std::ssize(product.sizes); ++group) {
    const Rows rows{group, first,
                    std::clamp<int64_t>(product.sizes[group], 0, product.rows - first)};
    first += rows.count;
    if (!product.by_rows || rows.count > kFewRows) {
      multiply_many(product, rows);
    } else if (rows.count > 0) {
      few.push_back(rows);
    }
  }
  if (few.empty()) return;
  parallel_for(std::ssize(few), [&](int64_t i) {
    product.bfloat16 ? multiply_few<c10::BFloat16>(product, few[i])
                     : multiply_few<float>(product, few[i]);
  });
}

}  // namespace tpu::cpu_kernels
