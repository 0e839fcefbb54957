#include "platform/cpu/kernels/scan.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "platform/cpu/kernels/parallel.h"

namespace tpu::cpu_kernels {
namespace {

template <class Total, class T, class Combine>
void scan(const ir::Dims& shape, const T* x, T* result, Combine combine) {
  constexpr int64_t kTaskElements = 1 << 15;
  const int64_t outer = shape[0], length = shape[1], inner = shape[2];
  const auto along_row = [&](const T* from, T* to) {
    Total total = to[0] = from[0];
    for (int64_t i = 1; i < length; ++i) to[i] = total = combine(total, Total(from[i]));
  };
  const auto along_columns = [&](const T* from, T* to) {
    std::vector<Total> totals(from, from + inner);
    std::copy_n(from, inner, to);
    for (int64_t at = inner; at < length * inner; at += inner) {
      for (int64_t j = 0; j < inner; ++j)
        to[at + j] = totals[j] = combine(totals[j], Total(from[at + j]));
    }
  };
  const int64_t size = length * inner, count = kTaskElements / size + 1;
  parallel_for((outer + count - 1) / count, [&](int64_t task) {
    for (int64_t i = task * count; i < std::min(outer, (task + 1) * count); ++i)
      inner == 1 ? along_row(x + i * size, result + i * size)
                 : along_columns(x + i * size, result + i * size);
  });
}

// Floats add up in double precision, as in PyTorch, and integers wrap. NaN beats all.
template <class T, class Total>
void scan_with(ir::Op combiner, const ir::Dims& shape, const void* from, void* to) {
  const auto* x = static_cast<const T*>(from);
  auto* result = static_cast<T*>(to);
  if (combiner == ir::Op::Add) return scan<Total>(shape, x, result, std::plus());
  if (combiner == ir::Op::Mul) return scan<Total>(shape, x, result, std::multiplies());
  const auto extreme = [&](auto beats) {
    scan<T>(shape, x, result, [&](T a, T b) {
      if (std::isnan(b)) [[unlikely]]
        return b;
      return beats(b, a) ? b : a;
    });
  };
  combiner == ir::Op::Max ? extreme(std::greater()) : extreme(std::less());
}

}  // namespace

void scan_middle_axis(ir::Op combiner, ir::DType dtype, const ir::Dims& shape, const void* x,
                      void* result) {
  const auto function = dtype == ir::DType::F32   ? scan_with<float, double>
                        : dtype == ir::DType::F64 ? scan_with<double, double>
                        : dtype == ir::DType::S32 ? scan_with<int32_t, uint32_t>
                                                  : scan_with<int64_t, uint64_t>;
  function(combiner, shape, x, result);
}

}  // namespace tpu::cpu_kernels
