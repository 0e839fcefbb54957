#include "platform/cpu/kernels/scan.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "platform/cpu/kernels/parallel.h"

namespace tpu::cpu_kernels {
namespace {

template <class Beats>
struct Extreme {
  template <class T>
  T operator()(T a, T b) const {
    return std::isnan(b) || Beats()(b, a) ? b : a;
  }
};

template <class Total, class T, class Combine>
void scan_row(const T* from, T* to, int64_t length, Combine combine) {
  Total total = to[0] = from[0];
  for (int64_t i = 1; i < length; ++i) to[i] = total = combine(total, Total(from[i]));
}

// Most stretches of a long row leave its extreme as it is, which vectors find out at once.
template <class Total, class T, class Beats>
void scan_row(const T* from, T* to, int64_t length, Extreme<Beats> combine) {
  constexpr int64_t kStretch = 32;
  T best = from[0];
  int64_t at = 0;
  for (; at + kStretch <= length; at += kStretch) {
    int changes = 0;
    for (int64_t i = 0; i < kStretch; ++i)
      changes |= std::isnan(from[at + i]) | Beats()(from[at + i], best);
    if (changes == 0) {
      std::fill_n(to + at, kStretch, best);
      continue;
    }
    for (int64_t i = at; i < at + kStretch; ++i) to[i] = best = combine(best, from[i]);
  }
  for (; at < length; ++at) to[at] = best = combine(best, from[at]);
}

template <class Total, class T, class Combine>
void scan(const ir::Dims& shape, const T* x, T* result, Combine combine) {
  constexpr int64_t kTaskElements = 1 << 15;
  const int64_t outer = shape[0], length = shape[1], inner = shape[2];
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
      inner == 1 ? scan_row<Total>(x + i * size, result + i * size, length, combine)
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
  if (combiner == ir::Op::Max) return scan<T>(shape, x, result, Extreme<std::greater<>>());
  scan<T>(shape, x, result, Extreme<std::less<>>());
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
