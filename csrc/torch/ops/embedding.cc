// Embeddings, and bags of them.
#include <ATen/ops/embedding_backward.h>
#include "ir/build/strided.h"
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

Value look_up(V table, V indices) {
  TORCH_CHECK(table.rank() == 2, "'weight' must be 2-D");
  require_index_dtype(indices);
  return gather_through_view(table, {0},
                             {checked_index(indices, table.size(0), Negative::Invalid)});
}

Value embedding_backward(V grad, V indices, int64_t rows, int64_t padding_row, bool by_frequency) {
  const Value index = convert(indices, index_dtype(rows));
  const Value row = where(index == size_like(index, padding_row), -1, index);
  const DType dtype = wide(grad.dtype());
  Value total = scatter(Op::Add, zeros({rows, grad.size(-1)}, dtype), {0}, {row}, widen(grad));
  if (by_frequency) {
    const Value uses = scatter(Op::Add, zeros({rows}, dtype), {0}, {row}, constant(1, dtype));
    total = total / unreduce(maximum(uses, 1), total, {1});
  }
  return convert(total, grad.dtype());
}

Value renormalise(V table, V indices, double limit, double order) {
  require_index_dtype(indices);
  TORCH_CHECK(table.rank() == 2, "'weight' must be 2-D");
  const Value index = checked_index(flatten(indices), table.size(0), Negative::FromEnd);
  const Value rows = floating(gather(table, {0}, {index}));
  const Value length = unsqueeze(vector_norm(rows, order, {1}), 1), most = like(rows, limit);
  return scatter(
      Op::Select, table, {0}, {index},
      convert(where(length > most, rows * (most / (length + 1e-7)), rows), table.dtype()));
}

enum Mode : uint8_t { kSum, kMean, kMax };

// Gives the bags, the bag of each index, the size of each bag, and the rows of the maxima.
Values embedding_bag(V table, V indices, V offsets, bool /*by_frequency*/, int64_t mode,
                     bool /*sparse*/, V weights, bool ends_with_total, int64_t padding_row) {
  require_index_dtype(offsets);
  TORCH_CHECK(indices.rank() == 1, "embedding_bag: input has to be a 1D or 2D Tensor, and 1D ",
              "beside offsets, but got sizes ", to_sizes(indices.shape()));
  TORCH_CHECK(offsets.rank() == 1 && (!ends_with_total || offsets.numel() > 0),
              "embedding_bag: offsets has to be a 1D Tensor, with a last offset if that is "
              "included, but got sizes ",
              to_sizes(offsets.shape()));
  TORCH_CHECK(table.rank() == 2, "embedding_bag: weight has to be a 2D Tensor, but got sizes ",
              to_sizes(table.shape()));
  TORCH_CHECK(!weights || (mode == kSum && weights.dtype() == table.dtype() &&
                           weights.shape() == indices.shape()),
              "embedding_bag: per_sample_weights need mode='sum', the dtype of the weight and the "
              "sizes of the indices");
  Value rows = floating(look_up(table, indices));
  if (weights) rows = rows * unsqueeze(widen(weights), 1);
  const int64_t bags = offsets.numel() - (ends_with_total ? 1 : 0);
  const Value item = positions(indices.numel());
  const Value starts = convert(narrow(offsets, 0, 0, bags), item.dtype());
  check(
      ((positions(starts, 0) == 0) & (starts != 0)) | (starts > size_like(starts, indices.numel())),
      {Violation::BadValue});
  const Value one = constant(1, index_dtype(bags));
  const Value begun = scatter(Op::Add, zeros(item.shape(), one.dtype()), {0}, {starts}, one);
  const Value owner = scan(Op::Add, begun, 0) - 1;
  const Value bag = where(indices == size_like(indices, padding_row), -1, owner);
  const auto gathered = [&](Op combiner, const Dims& shape, V x) {
    return scatter(combiner, broadcast_to(identity_of(combiner, x.dtype()), shape), {0}, {bag}, x);
  };
  const Dims shape{bags, table.size(1)};
  const Value sizes = gathered(Op::Add, {bags}, constant(1, item.dtype())),
              filled = unsqueeze(sizes > 0, 1);
  Value result = gathered(mode == kMax ? Op::Max : Op::Add, shape, rows), winners = sizes;
  if (mode == kMean) result = result / convert(unsqueeze(sizes, 1), rows.dtype());
  if (mode == kMax) {
    const Value first = gathered(
        Op::Min, shape,
        where(rows == gather(result, {0}, {owner}), unsqueeze(item, 1), highest(item.dtype())));
    winners = where(
        filled, gather(indices, {0}, {minimum(first, size_like(first, indices.numel() - 1))}), 0);
  }
  return {convert(where(filled, result, 0), table.dtype()), convert(owner, indices.dtype()),
          convert(sizes, indices.dtype()), convert(winners, indices.dtype())};
}

// The gradient of each row that was looked up.
Value row_gradients(V grad, V owner, V sizes, int64_t mode, V weights) {
  Value bags = widen(grad);
  if (mode == kMean) bags = bags / convert(unsqueeze(maximum(sizes, 1), 1), bags.dtype());
  const Value rows = gather(bags, {0}, {convert(owner, index_dtype(grad.size(0)))});
  return weights ? rows * unsqueeze(widen(weights), 1) : rows;
}

Value bag_backward(V grad, V indices, V owner, V sizes, V winners, int64_t rows, bool by_frequency,
                   int64_t mode, V weights, int64_t padding_row) {
  if (mode != kMax) {
    return convert(embedding_backward(row_gradients(grad, owner, sizes, mode, weights), indices,
                                      rows, padding_row, by_frequency),
                   grad.dtype());
  }
  const Value blank = zeros({rows, grad.size(1)}, wide(grad.dtype()));
  const Value row = where(unsqueeze(sizes > 0, 1), convert(winners, index_dtype(rows)), -1);
  return convert(scatter(Op::Add, blank, {0, 1}, coordinates_along(blank, 0, row), widen(grad)),
                 grad.dtype());
}

const OpFamily kEmbedding([] {
  lower("embedding", look_up);
  lower("embedding_dense_backward", embedding_backward);
  lower("embedding_renorm_", renormalise);

  lower("_embedding_bag", embedding_bag);
  lower("_embedding_bag_forward_only", embedding_bag);
  lower("_embedding_bag_dense_backward", bag_backward);
  lower("_embedding_bag_backward", [](Call& call, V grad, const Tensor& indices,
                                      const Tensor& /*offsets*/, V owner, V sizes, V winners,
                                      int64_t rows, bool by_frequency, int64_t mode, bool sparse,
                                      V weights, int64_t padding_row) {
    const auto tensor = [&](V x) { return to_tensor(convert(x, grad.dtype()), call.device()); };
    if (!sparse)
      return tensor(bag_backward(grad, read(indices), owner, sizes, winners, rows, by_frequency,
                                 mode, weights, padding_row));
    return at::embedding_backward(tensor(row_gradients(grad, owner, sizes, mode, weights)), indices,
                                  rows, padding_row, by_frequency, true);
  });
  lower("_embedding_bag_per_sample_weights_backward", [](V grad, V table, V indices,
                                                         const Tensor& /*offsets*/, V owner,
                                                         int64_t /*mode*/, int64_t padding_row) {
    const Value products =
        sum(row_gradients(grad, owner, {}, kSum, {}) * widen(look_up(table, indices)), {1});
    return convert(where(indices == size_like(indices, padding_row), 0, products), grad.dtype());
  });
});

}  // namespace
}  // namespace tpu::ops
