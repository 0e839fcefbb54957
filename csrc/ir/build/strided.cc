#include "ir/build/strided.h"

#include <optional>

#include "ir/build/math.h"

namespace tpu::ir {
namespace {

// Below this, copying the view costs less than the arithmetic on the indices.
constexpr int64_t kLeastBytes = 1 << 20;
// The view has at least this many times the elements that are touched.
constexpr int64_t kLeastRatio = 4;

// The elements of a value among the bytes of `base`. Its strides and offset count its own elements.
struct Strided {
  Value base;
  DType dtype;
  Dims sizes, strides;
  int64_t offset = 0;

  bool is_whole() const {
    return product(sizes) * width(dtype) == base.bytes() && strides == row_major_strides(sizes);
  }
};

// Nothing if that would move elements.
std::optional<Dims> reshaped_strides(const Strided& x, const Dims& sizes) {
  Dims strides(sizes.size(), 1);
  // What is left of the run of elements that is being dealt out, and its stride.
  int64_t left = 1, stride = 1, from = x.sizes.size();
  for (int64_t axis = sizes.size() - 1; axis >= 0; --axis) {
    while (left % sizes[axis] != 0) {
      if (x.sizes[--from] == 1) continue;
      if (left == 1) stride = x.strides[from];
      if (x.strides[from] != left * stride) return std::nullopt;
      left *= x.sizes[from];
    }
    strides[axis] = stride;
    stride *= sizes[axis];
    left /= sizes[axis];
  }
  return strides;
}

std::optional<Strided> as_strided(const Value& x, int depth = 0) {
  constexpr int kDeepest = 8;
  const Op op = x->op;
  if (op == Op::Data || op == Op::Scatter || op == Op::Update || op == Op::Broadcast) {
    if (x.bytes() < kLeastBytes) return std::nullopt;
    return Strided{x, x.dtype(), x.shape(), row_major_strides(x.shape())};
  }
  const bool is_step =
      op == Op::Reshape || op == Op::Slice || op == Op::Transpose || op == Op::Bitcast;
  auto view = is_step && depth < kDeepest ? as_strided(x->operands[0], depth + 1) : std::nullopt;
  if (!view) return std::nullopt;
  if (op == Op::Slice) {
    for (int64_t axis = 0; axis < x.rank(); ++axis)
      view->offset += x->as<attr::Offsets>().start[axis] * view->strides[axis];
  } else if (op == Op::Transpose) {
    view->strides = select_axes(view->strides, x->as<attr::Transpose>().permutation);
  } else if (view->is_whole()) {
    view->strides = row_major_strides(x.shape());
  } else if (auto strides = op == Op::Reshape ? reshaped_strides(*view, x.shape()) : std::nullopt) {
    view->strides = std::move(*strides);
  } else {
    return std::nullopt;
  }
  view->sizes = x.shape();
  view->dtype = x.dtype();
  return view;
}

// The indices for the leading axes of `base` that name runs of `run` elements, given the numbers of
// those runs. The base keeps its shape: a TPU would copy it to change that, and so would a launch
// that took it in one shape and gave it in another.
Values coordinates(const Value& base, int64_t run, const Value& number) {
  const Dims strides = row_major_strides(base.shape());
  int64_t last = 0;
  while (run % strides[last] != 0) ++last;
  const auto size = [&](int64_t value) { return integer_scalar(value, number.dtype()); };
  Value rest = number;
  if (const int64_t parts = run / strides[last]; parts > 1) {
    Dims shape = number.shape();
    shape.push_back(parts);
    rest =
        unsqueeze(number, number.rank()) * size(parts) + iota(shape, number.rank(), number.dtype());
  }
  const Value is_dropped = rest < 0;
  Values digits;
  for (int64_t axis = last; axis > 0; rest = rest / size(base.size(axis--)))
    digits.insert(0, rest % size(base.size(axis)));
  digits.insert(0, where(is_dropped, -1, rest));
  return digits;
}

// From indices of the view to those of its base. `is_write` says what becomes of one that is out of
// range: it is dropped, or else clamped.
Values indices_of_base(const Strided& view, const Dims& axes, const Values& indices,
                       bool is_write) {
  const int64_t rank = view.sizes.size(), unit = width(view.dtype);
  const int64_t count = view.base.bytes() / unit, stored_unit = width(view.base.dtype());
  const Dims dense = row_major_strides(view.sizes);
  // The axes from `first` on are one run in memory.
  const auto suits = [&](int64_t first) {
    const int64_t row = dense[first - 1];
    for (int64_t axis = 0; axis < rank; ++axis) {
      const int64_t stride = view.strides[axis];
      if (view.sizes[axis] > 1 && (axis < first ? stride % row != 0 : stride != dense[axis]))
        return false;
    }
    return view.offset % row == 0 && count % row == 0 && row * unit % stored_unit == 0;
  };
  int64_t first = axes.back() + 1;
  while (first <= rank && !suits(first)) ++first;
  if (first > rank) return {};

  const int64_t row = dense[first - 1], position = index_position(axes);
  const DType dtype = index_dtype(std::max(count, view.base.numel()));
  const auto number = [&](int64_t value) { return integer_scalar(value, dtype); };
  Value index = number(view.offset / row), inside = constant(1, DType::Bool);
  for (int64_t i = 0; i < axes.size(); ++i) {
    const Value& given = indices[i];
    const Value last = integer_scalar(view.sizes[axes[i]] - 1, given.dtype());
    inside = inside & (given >= 0) & (given <= last);
    index = index +
            convert(minimum(maximum(given, 0), last), dtype) * number(view.strides[axes[i]] / row);
  }
  const Dims shape = gathered_shape(view.sizes.slice(0, first), axes, index.shape());
  Dims indexed = all_axes(index.rank());
  for (int64_t& axis : indexed) axis += position;
  index = broadcast(index, shape, indexed);
  const Dims others = remove_axes(all_axes(first), axes);
  const Dims places = remove_axes(all_axes(shape.size()), indexed);
  for (int64_t i = 0; i < others.size(); ++i)
    index = index + iota(shape, places[i], dtype) * number(view.strides[others[i]] / row);
  if (is_write) index = where(broadcast(inside, shape, indexed), index, -1);
  return coordinates(view.base, row * unit / stored_unit, index);
}

// The same bytes in another type.
Value recast(const Value& x, DType dtype, const Dims& shape) {
  const int64_t parts = width(dtype) / width(x.dtype());
  return reshape(bitcast(parts > 1 ? reshape(x, {x.numel() / parts, parts}) : x, dtype), shape);
}

std::optional<Strided> view_worth_folding(const Value& x, int64_t touched) {
  if (touched == 0 || touched * kLeastRatio > x.numel()) return std::nullopt;
  auto view = as_strided(x);
  return view && view->is_whole() && view->dtype == view->base.dtype() ? std::nullopt : view;
}

}  // namespace

Value gather_through_view(const Value& x, const Dims& axes, const Values& indices) {
  const Value plain = gather(x, axes, indices);
  const auto view = view_worth_folding(x, plain.numel());
  const Values place = view ? indices_of_base(*view, axes, indices, /*is_write=*/false) : Values();
  if (place.empty()) return plain;
  return recast(gather(view->base, all_axes(place.size()), place), x.dtype(), plain.shape());
}

Value scatter_through_view(const Value& stored, const Dims& strides, int64_t offset,
                           const Value& value) {
  if (value->op != Op::Scatter || stored.bytes() < kLeastBytes) return {};
  const Values& in = value->operands;
  const auto& [combiner, axes] = value->as<attr::Scatter>();
  const auto view = view_worth_folding(in[0], in[1].numel());
  const auto whole = as_strided(stored);
  if (!view || !whole || !whole->is_whole() || view->base.node() != whole->base.node() ||
      view->offset != offset || (view->dtype != view->base.dtype() && combiner != Op::Select)) {
    return {};
  }
  for (int64_t axis = 0; axis < strides.size(); ++axis) {
    if (view->sizes[axis] > 1 && view->strides[axis] != strides[axis]) return {};
  }
  const Values place = indices_of_base(*view, axes, in.slice(2, in.size()), /*is_write=*/true);
  if (place.empty()) return {};
  const Value& base = view->base;
  const Dims leading = all_axes(place.size());
  return scatter(
      combiner, base, leading, place,
      recast(in[1], base.dtype(), gathered_shape(base.shape(), leading, place[0].shape())));
}

}  // namespace tpu::ir
