// Subscripts and masks. Of a size that depends on the data, only the count is read back.

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/index_meta_dispatch.h>
#include <ATen/ops/nonzero.h>
#include "ir/build/strided.h"
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

using IndexList = c10::List<std::optional<Tensor>>;

bool is_mask(const Tensor& index) {
  return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
}

// The indices of x[...], with masks turned into coordinates.
struct Subscript {
  Dims axes;
  std::vector<Tensor> tensors;
  Values indices;

  Subscript(const Tensor& self, const IndexList& list) {
    TORCH_CHECK(self.is_privateuseone(),
                "indices should be either on cpu or on the same device as the indexed tensor (",
                self.device(), ")");
    int64_t axis = 0;
    for (const std::optional<Tensor> item : list) {
      const bool given = item && item->defined();
      const int64_t span = given && is_mask(*item) ? item->dim() : 1;
      TORCH_CHECK_INDEX(axis + span <= self.dim(), "too many indices for tensor of dimension ",
                        self.dim());
      if (given && is_mask(*item)) {
        if (item->scalar_type() == c10::kByte)
          TORCH_WARN("indexing with dtype torch.uint8 is now deprecated. Use torch.bool");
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

Tensor layout_of(const Tensor& x) {
  return at::detail::empty_strided_meta(x.sizes(), x.strides(), x.scalar_type());
}

Value subscripted(Call& call, const Tensor& self, const IndexList& list) {
  const Subscript subscript(self, list);
  Value y = gather_through_view(read(self), subscript.axes, subscript.indices);
  const auto is_plain = [](const Tensor& x) { return x.is_contiguous(); };
  if (y.numel() == 0 || (is_plain(self) && std::ranges::all_of(subscript.tensors, is_plain)))
    return y;
  // The result's axes lie in the order of the operands', which decides what can later be a view.
  IndexList layouts;
  layouts.resize(subscript.axes.back() + 1);
  for (int64_t i = 0; i < subscript.axes.size(); ++i)
    layouts.set(subscript.axes[i], layout_of(subscript.tensors[i]));
  const Tensor planned = at::meta::index(layout_of(self), layouts);
  call.define_output(0, planned.sizes(), planned.strides(), self.scalar_type());
  return y;
}

// If one mask chooses the places and all get the same, there is no need to find them. Otherwise
// null.
Value put_where_masked(const Tensor& self, const IndexList& list, const Tensor& values,
                       bool accumulate) {
  Tensor mask;
  int64_t axis = 0;
  for (const std::optional<Tensor> item : list) {
    if (!item || !item->defined()) {
      axis += mask.defined() ? 0 : 1;
    } else if (std::exchange(mask, *item).defined()) {
      return {};
    }
  }
  if (!mask.defined() || mask.scalar_type() != c10::kBool || mask.dim() == 0 ||
      !self.is_privateuseone() || std::ssize(list) - 1 + mask.dim() > self.dim() ||
      mask.sizes() != self.sizes().slice(axis, mask.dim()))
    return {};
  const Dims masked = all_axes(self.dim()).slice(axis, axis + mask.dim());
  Dims place = remove_axes(to_dims(self.sizes()), masked);
  place.insert(axis, 1);
  if (!at::is_expandable_to(values.sizes(), to_sizes(place))) return {};

  const Value is_chosen = broadcast(read(mask.to(self.device())), to_dims(self.sizes()), masked);
  const Value x = read(self);
  const Value y = unreduce(squeeze(broadcast_to(read(values), place), axis), x, masked);
  if (!accumulate) return where(is_chosen, y, x);
  return where(is_chosen, x.dtype() == DType::Bool ? x | y : x + y, x);
}

Value index_put(Call& call, const Tensor& self, const IndexList& list, const Tensor& values,
                bool accumulate) {
  TORCH_CHECK(!list.empty(), "index_put: at least one index must be provided");
  std::vector inputs{values};
  for (const std::optional<Tensor> item : list) {
    if (item && item->defined()) inputs.push_back(*item);
  }
  check_overlap(call, inputs);
  const bool is_alike = values.scalar_type() == self.scalar_type();
  if (Value whole = is_alike ? put_where_masked(self, list, values, accumulate) : Value())
    return whole;
  const Subscript subscript(self, list);
  const Value x = read(self);
  Value updates = read(values);
  const int64_t rank = x.rank() - subscript.axes.size() + subscript.indices[0].rank();
  while (updates.rank() > rank && updates.size(0) == 1) updates = squeeze(updates, 0);
  const Dims places = gathered_shape(x.shape(), subscript.axes, subscript.indices[0].shape());
  TORCH_CHECK(at::is_expandable_to(to_sizes(updates.shape()), to_sizes(places)),
              "shape mismatch: value tensor of shape ", values.sizes(),
              " cannot be broadcast to indexing result of shape ", to_sizes(places));
  TORCH_CHECK(is_alike, "Index put requires the source and destination dtypes match, got ",
              self.scalar_type(), " for the destination and ", values.scalar_type(),
              " for the source.");
  return scatter(accumulate ? Op::Add : Op::Select, x, subscript.axes, subscript.indices, updates);
}

// The row-major positions of the first `size` elements that are not zero, and then -1.
Value nonzero_positions(V x, int64_t size) {
  const Value found = flatten(x) != 0, index = positions(found, 0);
  const Value slots = scan(Op::Add, convert(found, index.dtype()), 0) - 1;
  const Value kept = found & (slots < size_like(slots, size));
  return scatter(Op::Select, broadcast_to(constant(-1, index.dtype()), {size}), {0},
                 {where(kept, slots, -1)}, index);
}

// [positions, rank].
Value to_coordinates(V flat, IntArrayRef sizes) {
  if (sizes.empty() || flat.numel() == 0)
    return zeros({flat.numel(), std::ssize(sizes)}, DType::S64);
  Value rest = unsqueeze(flat, 1);
  Values coordinates;
  for (int64_t axis = std::ssize(sizes) - 1; axis > 0; --axis) {
    coordinates.insert(0, rest % size_like(rest, sizes[axis]));
    rest = rest / size_like(rest, sizes[axis]);
  }
  coordinates.insert(0, rest);
  return convert(concat(coordinates, 1), DType::S64);
}

void require_long_output(const Call& call) {
  TORCH_CHECK(!call.output().defined() || call.dtype() == DType::S64, current_origin(),
              ": Expected out tensor to have scalar type Long but got scalar type ",
              call.output().scalar_type());
}

Value nonzero(Call& call, const Tensor& self) {
  require_long_output(call);
  const Tensor flat = to_tensor(nonzero_positions(read(self), self.numel()), call.device());
  const Tensor total =
      to_tensor(sum(convert(read(flat) >= 0, index_dtype(self.numel()))), call.device());
  const auto found = total.item<int64_t>();
  const Value rows = to_coordinates(narrow(read(flat), 0, 0, found), self.sizes());
  // Each coordinate is contiguous, as on the CPU and on CUDA.
  call.define_output(0, to_sizes(rows.shape()), {1, std::max<int64_t>(rows.size(0), 1)},
                     c10::kLong);
  return rows;
}

Value nonzero_static(Call& call, V x, int64_t size, int64_t fill) {
  TORCH_CHECK(size >= 0, "nonzero_static: 'size' must be an non-negative integer");
  require_long_output(call);
  const Value flat = nonzero_positions(x, size);
  return where(unsqueeze(flat >= 0, 1), to_coordinates(flat, to_sizes(x.shape())),
               integer_scalar(fill, DType::S64));
}

Value masked_scatter(Call& call, V x, V mask, V source) {
  at::assert_no_internal_overlap(call.output());
  TORCH_CHECK(mask.dtype() == DType::Bool,
              "masked_scatter_ only supports boolean masks, but got mask with dtype ",
              info(mask.dtype()).name);
  TORCH_CHECK(x.dtype() == source.dtype(),
              "masked_scatter: expected self and source to have same dtypes but got ",
              info(x.dtype()).name, " and ", info(source.dtype()).name);
  const Value chosen = flatten(broadcast_to(mask, x.shape()));
  const Value taken = scan(Op::Add, convert(chosen, index_dtype(x.numel())), 0);
  const Value filled = where(chosen, gather(flatten(source), {0}, {taken - 1}), flatten(x));
  check(taken > size_like(taken, source.numel()), {Violation::BadValue});
  return reshape(filled, x.shape());
}

// Each position, as many times as `repeats` says.
Value repeat_interleave(Call& call, const Tensor& repeats, std::optional<int64_t> given_total) {
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  const Value counts = read(repeats);
  require_index_dtype(counts);
  const int64_t total =
      given_total ? *given_total : read_back(call, where(amax(counts < 0), -1, sum(counts)));
  TORCH_CHECK(total >= 0, "repeats can not be negative");
  const Value ends = scan(Op::Add, read(repeats, index_dtype(total)), 0);
  check(amax(read(repeats) < 0) | (sum(read(repeats)) != size_like(counts, total)),
        {Violation::BadValue});
  return convert(search_sorted(ends, positions(total), true), counts.dtype());
}

Value masked_select(const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == c10::kBool, "masked_select: expected BoolTensor for mask");
  const Dims shape = broadcast_shapes(to_dims(self.sizes()), to_dims(mask.sizes()));
  const Tensor positions = at::nonzero(mask.expand(to_sizes(shape)).flatten());
  const Value x = flatten(broadcast_to(read(self), shape));
  return gather(x, {0}, {convert(flatten(read(positions)), index_dtype(x.numel()))});
}

const OpFamily kIndex([] {
  lower("index.Tensor", subscripted);
  lower("_index_put_impl_", index_put);
  lower("nonzero", nonzero);
  lower("masked_select", masked_select);
  lower("nonzero_static", nonzero_static);
  lower("masked_scatter_", masked_scatter);
  lower("repeat_interleave.Tensor", repeat_interleave);
});

}  // namespace
}  // namespace tpu::ops
