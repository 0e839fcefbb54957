// Distances between the rows of matrices.
#include <cmath>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

// [..., rows of a, rows of b, features]. It is fused into its reduction, and never stored.
Value differences(V a, V b) {
  TORCH_CHECK(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-1) && a.dtype() == b.dtype(),
              "cdist expected matrices of one dtype with equally long rows, but got sizes ",
              to_sizes(a.shape()), " and ", to_sizes(b.shape()));
  return unsqueeze(floating(a), a.rank() - 1) - unsqueeze(floating(b), b.rank() - 2);
}

Value lengths(V difference, double p) {
  TORCH_CHECK(p >= 0, current_origin(), " only supports non-negative p values");
  const Value length = vector_norm(difference, p, {difference.rank() - 1});
  return difference.size(-1) == 0 ? zeros(length.shape(), length.dtype()) : length;
}

// The gradient of each difference.
Value lengths_backward(V grad, V difference, double p, V length) {
  const Value g = unsqueeze(widen(grad), grad.rank()), d = unsqueeze(widen(length), length.rank());
  if (p == 0) return zeros(difference.shape(), g.dtype());
  if (p == 1) return g * sign(difference);
  if (std::isinf(p)) return where(abs(difference) == d, g * sign(difference), 0);
  const Value slope =
      p == 2 ? difference / d : sign(difference) * pow(abs(difference) / d, like(d, p - 1));
  return where((d == 0) | (difference == 0), 0, g * slope);
}

// The rows of each pair of pdist.
Values pairs_of(V x) {
  TORCH_CHECK(x.rank() == 2, "pdist only supports 2D tensors, got: ", x.rank(), "D");
  const int64_t n = x.size(0);
  const Value row = iota({n}, 0, index_dtype(n * n)), size = size_like(row, n);
  const Value starts = row * (2 * size - row - 1) / 2,
              pair = iota({n * (n - 1) / 2}, 0, row.dtype());
  const Value first = convert(search_sorted(starts, pair, true), row.dtype()) - 1;
  return {first, pair - gather(starts, {0}, {first}) + first + 1};
}

Value pair_differences(V x, const Values& pairs) {
  return gather(floating(x), {0}, {pairs[0]}) - gather(floating(x), {0}, {pairs[1]});
}

const OpFamily kDistance([] {
  lower("_cdist_forward",
        [](V a, V b, double p) { return convert(lengths(differences(a, b), p), a.dtype()); });
  lower("_cdist_backward", [](V grad, V a, V b, double p, V length) {
    const Value each = lengths_backward(grad, differences(a, b), p, length);
    return convert(sum(each, {each.rank() - 2}), a.dtype());
  });
  lower("_pdist_forward", [](V x, double p) {
    return convert(lengths(pair_differences(x, pairs_of(x)), p), x.dtype());
  });
  lower("_pdist_backward", [](V grad, V x, double p, V length) {
    const Values pairs = pairs_of(x);
    const Value each = lengths_backward(grad, pair_differences(x, pairs), p, length);
    const Value firsts = scatter(Op::Add, zeros(x.shape(), each.dtype()), {0}, {pairs[0]}, each);
    return convert(scatter(Op::Add, firsts, {0}, {pairs[1]}, -each), x.dtype());
  });
});

}  // namespace
}  // namespace tpu::ops
