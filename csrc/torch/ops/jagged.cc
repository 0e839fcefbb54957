// Between the rows of a jagged tensor, which lie one sequence after another, and a padded batch.
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

struct Sequences {
  Value starts, ends;

  Sequences(at::TensorList offsets, int64_t rows) {
    TORCH_CHECK(offsets.size() == 1 && offsets[0].dim() == 1 && offsets[0].numel() > 0,
                current_origin(), ": expected one vector of offsets, but got ", offsets.size());
    const Value all = read(offsets[0], index_dtype(rows));
    starts = narrow(all, 0, 0, all.numel() - 1);
    ends = narrow(all, 0, 1, all.numel() - 1);
  }
};

// The elements of `x` at `indices` where `inside`, and elsewhere `fill`.
Value pick_or(V x, const Values& indices, V inside, V fill) {
  const Dims axes = all_axes(indices.size());
  const Dims shape = gathered_shape(x.shape(), axes, inside.shape());
  if (x.numel() == 0 || inside.numel() == 0) return broadcast_to(fill, shape);
  return where(broadcast(inside, shape, all_axes(inside.rank())), gather(x, axes, indices), fill);
}

Value to_padded(V rows, at::TensorList offsets, IntArrayRef longest, double padding) {
  TORCH_CHECK(rows.rank() > 0 && longest.size() == 1 && longest[0] >= 0, current_origin(),
              ": expected rows and one length, but got ", to_sizes(rows.shape()), " and ", longest);
  const auto [starts, ends] = Sequences(offsets, rows.size(0) + longest[0]);
  check((starts < 0) | (ends > size_like(ends, rows.size(0))), {Violation::BadValue});
  const Value row = unsqueeze(starts, 1) + iota({1, longest[0]}, 1, starts.dtype());
  // The ends of int64, which reductions pad with, arrive rounded.
  const Value fill =
      is(rows.dtype(), kInteger) && padding >= 0x1p63 ? highest(rows.dtype()) : like(rows, padding);
  return pick_or(rows, {row}, row < unsqueeze(ends, 1), fill);
}

Value to_jagged(Call& call, const Tensor& padded, at::TensorList offsets,
                std::optional<int64_t> given) {
  TORCH_CHECK(padded.dim() >= 2 && !offsets.empty() && offsets[0].numel() == padded.size(0) + 1,
              current_origin(), ": expected an offset for each sequence of ", padded.sizes(),
              " and one more");
  const int64_t total = given ? *given : read_back(call, amax(read(offsets[0])));
  const auto [starts, ends] = Sequences(offsets, total);
  const Value x = read(padded), row = positions(total), zero = constant(0, x.dtype());
  if (x.numel() == 0) return pick_or(x, {row, row}, row < 0, zero);
  check(ends - starts > size_like(ends, x.size(1)), {Violation::BadValue});
  const Value sequence = convert(search_sorted(ends, row, true), row.dtype());
  return pick_or(x, {sequence, row - gather(starts, {0}, {sequence})}, row < amax(ends), zero);
}

const OpFamily kJagged([] {
  lower("_jagged_to_padded_dense_forward", to_padded);
  lower("_padded_dense_to_jagged_forward", to_jagged);
});

}  // namespace
}  // namespace tpu::ops
