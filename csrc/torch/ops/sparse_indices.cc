// Between the row of each entry of a sparse matrix, and the first entry of each row.
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

Value compress(V rows, int64_t count, bool narrow_result) {
  TORCH_CHECK(rows.rank() <= 1, "Input is supposed to be a vector, but got ", rows.rank(),
              " dimensional tensor.");
  const Value sorted = convert(flatten(rows), index_dtype(count));
  return convert(search_sorted(sorted, iota({count + 1}, 0, sorted.dtype()), false),
                 narrow_result ? DType::S32 : DType::S64);
}

// The coordinates in the batch come first.
Value expand(V starts, V columns, bool narrow_result, bool transposed) {
  TORCH_CHECK(starts.rank() > 0 && starts.rank() == columns.rank(),
              "expected crow_indices and col_indices of one rank, but got ",
              to_sizes(starts.shape()), " and ", to_sizes(columns.shape()));
  const int64_t last = columns.rank() - 1;
  const DType dtype = narrow_result ? DType::S32 : DType::S64;
  if (columns.numel() == 0) return zeros({last + 2, 0}, dtype);
  const Value entry = positions(columns, last);
  const Value rows = search_sorted(convert(starts, entry.dtype()), entry, true) - 1;
  Values coordinates;
  for (int64_t axis = 0; axis < last; ++axis) coordinates.push_back(positions(columns, axis));
  coordinates.append({transposed ? columns : rows, transposed ? rows : columns});
  for (Value& x : coordinates) x = convert(reshape(x, {1, x.numel()}), dtype);
  return concat(coordinates, 0);
}

const OpFamily kSparseIndices([] {
  lower("_convert_indices_from_coo_to_csr", compress);
  lower("_convert_indices_from_csr_to_coo", expand);
});

}  // namespace
}  // namespace tpu::ops
