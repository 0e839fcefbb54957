// Gathers and scatters.
#include <ATen/ops/gather_meta.h>
#include <ATen/ops/index_add_meta.h>
#include <ATen/ops/index_copy_meta.h>
#include <ATen/ops/nonzero.h>
#include <ATen/ops/scatter_add_meta.h>
#include <ATen/ops/scatter_meta.h>

#include "ops/common.h"

namespace tpu::ops {
namespace {

using IndexList = c10::List<std::optional<Tensor>>;

void require_index_dtype(V index) {
  TORCH_CHECK(index.dtype() == DType::S64 || index.dtype() == DType::S32, current_origin(),
              "(): Expected dtype int32 or int64 for index, but got ", info(index.dtype()).name);
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
}

// The indices of x[...], with masks turned into coordinates.
struct Subscript {
  Dims axes;
  Values indices;

  Subscript(const Tensor& self, const IndexList& list) {
    TORCH_CHECK(self.is_privateuseone(),
                "indices should be either on cpu or on the same device as the indexed tensor (",
                self.device(), ")");
    std::vector<Tensor> tensors;
    int64_t axis = 0;
    for (const std::optional<Tensor> item : list) {
      const bool given = item && item->defined();
      const int64_t span = given && is_mask(*item) ? item->dim() : 1;
      TORCH_CHECK_INDEX(axis + span <= self.dim(), "too many indices for tensor of dimension ",
                        self.dim());
      if (given && is_mask(*item)) {
        TORCH_CHECK_INDEX(item->sizes() == self.sizes().slice(axis, span), "The shape of the mask ",
                          item->sizes(), " at index ", axis,
                          " does not match the shape of the indexed tensor ", self.sizes());
        for (const Tensor& column : at::nonzero(*item).to(self.device()).unbind(1))
          tensors.push_back(column);
      } else if (given) {
        TORCH_CHECK_INDEX(item->scalar_type() == c10::kLong || item->scalar_type() == c10::kInt,
                          "tensors used as indices must be long, int, byte or bool tensors");
        tensors.push_back(item->to(self.device()));
      }
      for (int64_t i = 0; given && i < span; ++i) axes.push_back(axis + i);
      axis += span;
    }
    TORCH_CHECK_INDEX(!axes.empty(), "at least one index must be provided");

    // Only now are values read: finding the elements of a mask cuts the graph.
    Dims shape;
    try {
      for (const Tensor& tensor : tensors) shape = broadcast_shapes(shape, to_dims(tensor.sizes()));
    } catch (const Error& error) {
      TORCH_CHECK_INDEX(false, "shape mismatch: indexing tensors could not be broadcast together: ",
                        error.what());
    }
    for (int64_t i = 0; i < axes.size(); ++i) {
      const Value index = product(shape) == 0 ? zeros(shape, DType::S32) : read(tensors[i]);
      indices.push_back(
          broadcast_to(checked_index(index, self.size(axes[i]), Negative::FromEnd), shape));
    }
  }
};

Value index_put(const Tensor& self, const IndexList& list, const Tensor& values, bool accumulate) {
  TORCH_CHECK(values.scalar_type() == self.scalar_type(),
              "Index put requires the source and destination dtypes match, got ",
              self.scalar_type(), " for the destination and ", values.scalar_type(),
              " for the source.");
  const Subscript subscript(self, list);
  const Value x = read(self);
  Value updates = read(values);
  const int64_t rank = x.rank() - subscript.axes.size() + subscript.indices[0].rank();
  while (updates.rank() > rank && updates.size(0) == 1)
    updates = reshape(updates, remove_axes(updates.shape(), {0}));
  return scatter(accumulate ? Op::Add : Op::Select, x, subscript.axes, subscript.indices, updates);
}

// For the ops that take whole slices along one dimension.
Value slice_indices(V x, int64_t axis, V index, Negative negative = Negative::Invalid) {
  TORCH_CHECK_INDEX(index.rank() <= 1, current_origin(), "(): Index is supposed to be a vector");
  require_index_dtype(index);
  return checked_index(at_least_1d(index), at_least_1d(x).size(axis), negative);
}

Value scatter_slices(Op combiner, V x, int64_t dim, V index, V source,
                     Negative negative = Negative::Invalid) {
  const int64_t axis = axis_of(x, dim);
  const Value result =
      scatter(combiner, at_least_1d(x), {axis}, {slice_indices(x, axis, index, negative)}, source);
  return reshape(result, x.shape());
}

Values element_indices(V x, int64_t dim, V index) {
  const int64_t axis = axis_of(x, dim);
  return coordinates_along(x, axis,
                           checked_index(at_least_1d(index), x.size(axis), Negative::Invalid));
}

// `source` may be larger than `index`, or a single number.
Value scatter_elements(Op combiner, V self, int64_t dim, V index, V source) {
  if (index.numel() == 0) return self;
  const Value x = at_least_1d(self);
  const Value updates =
      source.rank() == 0 ? source : slice(source, Dims(x.rank(), 0), at_least_1d(index).shape());
  return scatter(combiner, x, all_axes(x.rank()), element_indices(x, dim, index), updates);
}

Value embedding_backward(V grad, V indices, int64_t rows, int64_t padding_row, bool by_frequency) {
  const Value index = convert(indices, index_dtype(rows));
  const Value row = where(index == integer_scalar(padding_row, index.dtype()), -1, index);
  const DType dtype = wide(grad.dtype());
  Value total = scatter(Op::Add, zeros({rows, grad.size(-1)}, dtype), {0}, {row}, widen(grad));
  if (by_frequency) {
    const Value uses = scatter(Op::Add, zeros({rows}, dtype), {0}, {row}, constant(1, dtype));
    total = total / unreduce(maximum(uses, 1), total, {1});
  }
  return convert(total, grad.dtype());
}

// Packs the positions into a buffer with room for all, and reads back only their count.
Value nonzero(Call& call, const Tensor& self) {
  const DType dtype = index_dtype(self.numel());
  const auto [positions, total] = [&] {
    const Value found = flatten(read(self)) != 0;
    const Value ones = convert(found, dtype);
    const Value slots = where(found, scan(Op::Add, ones, 0) - 1, -1);
    const Value packed = scatter(Op::Select, zeros(found.shape(), dtype), {0}, {slots},
                                 iota(found.shape(), 0, dtype));
    return std::pair(to_tensor(packed, call.device()), to_tensor(sum(ones), call.device()));
  }();
  const auto found = total.item<int64_t>();
  if (found == 0 || self.dim() == 0) return zeros({found, self.dim()}, DType::S64);

  Value rest = unsqueeze(narrow(read(positions), 0, 0, found), 1);
  Values coordinates;
  for (int64_t axis = self.dim() - 1; axis > 0; --axis) {
    const Value size = integer_scalar(self.size(axis), dtype);
    coordinates.insert(0, rest % size);
    rest = rest / size;
  }
  coordinates.insert(0, rest);
  return convert(concat(coordinates, 1), DType::S64);
}

Value masked_select(const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == c10::kBool, "masked_select: expected BoolTensor for mask");
  const Dims shape = broadcast_shapes(to_dims(self.sizes()), to_dims(mask.sizes()));
  const Tensor positions = at::nonzero(mask.expand(to_sizes(shape)).flatten());
  const Value x = flatten(broadcast_to(read(self), shape));
  return gather(x, {0}, {convert(flatten(read(positions)), index_dtype(x.numel()))});
}

const OpFamily kIndex([] {
  lower("index.Tensor", [](const Tensor& self, const IndexList& list) {
    const Subscript subscript(self, list);
    return gather(read(self), subscript.axes, subscript.indices);
  });
  lower("_index_put_impl_", index_put);
  lower("nonzero", nonzero);
  lower("masked_select", masked_select);

  lower("embedding", [](V table, V indices) {
    TORCH_CHECK(table.rank() == 2, "'weight' must be 2-D");
    require_index_dtype(indices);
    return gather(table, {0}, {checked_index(indices, table.size(0), Negative::Invalid)});
  });
  lower("embedding_dense_backward", embedding_backward);

  lower("index_select", [](V x, int64_t dim, V index) {
    const Value selected =
        gather(at_least_1d(x), {axis_of(x, dim)}, {slice_indices(x, axis_of(x, dim), index)});
    return x.rank() == 0 ? reshape(selected, {}) : selected;
  });
  structured<structured_index_copy>("index_copy", [](V x, int64_t dim, V index, V source) {
    return scatter_slices(Op::Select, x, dim, index, source);
  });
  structured<structured_index_add>(
      "index_add", [](V x, int64_t dim, V index, V source, const Scalar& alpha) {
        return scatter_slices(Op::Add, widen(x), dim, index, scaled(widen(source), alpha));
      });
  lower("index_fill_.int_Scalar", [](V x, int64_t dim, V index, const Scalar& fill) {
    return scatter_slices(Op::Select, x, dim, index, to_checked_value(fill, x.dtype()),
                          Negative::FromEnd);
  });

  structured<structured_gather>("gather", [](V self, int64_t dim, V index) {
    const Value x = at_least_1d(self);
    return gather(x, all_axes(x.rank()), element_indices(x, dim, index));
  });
  structured<structured_scatter_src>("scatter.src", [](V x, int64_t dim, V index, V source) {
    return scatter_elements(Op::Select, x, dim, index, source);
  });
  structured<structured_scatter_value>(
      "scatter.value", [](V x, int64_t dim, V index, const Scalar& fill) {
        return scatter_elements(Op::Select, x, dim, index, to_checked_value(fill, x.dtype()));
      });
  structured<structured_scatter_add>("scatter_add", [](V x, int64_t dim, V index, V source) {
    return scatter_elements(Op::Add, widen(x), dim, index, widen(source));
  });
});

}  // namespace
}  // namespace tpu::ops
