#include "torch/tensor/view_decoder.h"

#include "ir/build/math.h"

namespace tpu::device {

using namespace ir;

Dims Geometry::memory_order() const {
  Dims order;
  for (int64_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1 || strides[axis] == 0) continue;
    int64_t position = order.size();
    while (position > 0 && strides[order[position - 1]] < strides[axis]) --position;
    order.insert(position, axis);
  }
  return order;
}

namespace {

// Where each axis of `order` stands among them, when they are in the view's own order.
Dims ranks_of(const Dims& order) {
  Dims ranks;
  for (const int64_t axis : order) {
    ranks.push_back(std::ranges::count_if(order, [&](int64_t other) { return other < axis; }));
  }
  return ranks;
}

// The view's sizes, with 1 for the axes that it only repeats.
Dims distinct_sizes(const Geometry& view) {
  Dims sizes = view.sizes;
  for (int64_t axis = 0; axis < sizes.size(); ++axis) {
    if (view.strides[axis] == 0) sizes[axis] = 1;
  }
  return sizes;
}

}  // namespace

ViewDecoder::ViewDecoder(const Dims& stored_shape, const Geometry& view)
    : view_(view), order_(view.memory_order()) {
  // Axes that follow each other without a gap make one run.
  Runs runs;
  for (const int64_t axis : order_) {
    const Run run{view.sizes[axis], view.strides[axis]};
    if (!runs.empty() && runs.back().stride == run.size * run.stride) {
      runs.back() = {runs.back().size * run.size, run.stride};
    } else {
      runs.push_back(run);
    }
  }
  if (!decode_box(stored_shape, runs)) decode_nested(product(stored_shape), runs);
}

// Most views are one slice of the stored value, once its axes are split at the view's strides.
bool ViewDecoder::decode_box(Dims shape, const Runs& runs) {
  Dims strides = row_major_strides(shape);
  const auto axis_spanning = [&](int64_t stride) {
    int64_t axis = 0;
    while (axis < shape.size() && (stride < strides[axis] || stride >= strides[axis] * shape[axis]))
      ++axis;
    return axis;
  };
  for (const Run& run : runs) {
    const int64_t axis = axis_spanning(run.stride);
    if (axis == shape.size() || run.stride % strides[axis] != 0) return false;
    const int64_t minor = run.stride / strides[axis];
    if (shape[axis] % minor != 0) return false;
    if (minor == 1) continue;
    shape.insert(axis, shape[axis] / minor);
    shape[axis + 1] = minor;
    strides.insert(axis, run.stride);
  }

  Dims start = shape;
  Dims inner(shape.size(), 1);
  for (int64_t axis = 0; axis < shape.size(); ++axis)
    start[axis] = view_.offset / strides[axis] % shape[axis];
  for (Run run : runs) {
    while (run.size > 1) {
      const int64_t axis = axis_spanning(run.stride);
      if (axis == shape.size() || inner[axis] != 1) return false;
      // A run that outlasts an axis has to take all of it.
      inner[axis] = std::min(run.size, shape[axis]);
      if (start[axis] + inner[axis] > shape[axis] || run.size % inner[axis] != 0) return false;
      run = {run.size / inner[axis], run.stride * inner[axis]};
    }
  }
  steps_.push_back({shape, shape, std::move(start), std::move(inner)});
  return true;
}

// Otherwise, unless the view overlaps itself, each run cuts the rows of the one before into rows
// of its own stride.
void ViewDecoder::decode_nested(int64_t stored_count, const Runs& runs) {
  int64_t span = 1;
  for (int64_t i = runs.size() - 1; i >= 0; --i) {
    if (runs[i].stride < span) return;
    span += (runs[i].size - 1) * runs[i].stride;
  }
  Runs levels = runs;
  if (levels.empty() || levels.back().stride != 1) levels.push_back({1, 1});
  Dims outer{stored_count};
  for (const Run& run : levels) {
    Step step{outer, outer, Dims(outer.size(), 0), outer};
    if (steps_.empty()) step.start.back() = view_.offset;
    step.inner.back() = run.size * run.stride;
    step.room.back() = std::max(outer.back(), step.start.back() + step.inner.back());
    steps_.push_back(std::move(step));
    outer.back() = run.size;
    outer.push_back(run.stride);
  }
}

Value ViewDecoder::positions(int64_t stored_count) const {
  const DType dtype = index_dtype(stored_count);
  const Dims sizes = select_axes(view_.sizes, order_);
  Value position = integer_scalar(view_.offset, dtype);
  for (int64_t i = 0; i < order_.size(); ++i) {
    position = position + iota(sizes, i, dtype) * integer_scalar(view_.strides[order_[i]], dtype);
  }
  return position;
}

Value ViewDecoder::read(const Value& stored) const {
  Value x = stored;
  if (steps_.empty()) x = gather(flatten(x), {0}, {positions(x.numel())});
  for (const Step& step : steps_)
    x = slice(resize(reshape(x, step.outer), step.room), step.start, step.inner);
  x = transpose(reshape(x, select_axes(view_.sizes, order_)),
                inverse_permutation(ranks_of(order_)));
  return broadcast_to(reshape(x, distinct_sizes(view_)), view_.sizes);
}

Value ViewDecoder::in_memory_order(const Value& value, const Geometry& view) {
  const Value distinct = slice(value, Dims(value.rank(), 0), distinct_sizes(view));
  Dims order = view.memory_order();
  if (std::ranges::is_sorted(order)) return distinct;
  const Dims ranks = ranks_of(order);
  std::ranges::sort(order);
  return transpose(reshape(distinct, select_axes(view.sizes, order)), ranks);
}

Value ViewDecoder::write(const Value& stored, const Value& value) const {
  Value part = in_memory_order(value, view_);
  if (steps_.empty()) {
    const Value index = positions(stored.numel());
    part = scatter(Op::Select, flatten(stored), {0}, {index}, reshape(part, index.shape()));
  }
  Values wholes;
  Value x = stored;
  for (const Step& step : steps_) {
    wholes.push_back(resize(reshape(x, step.outer), step.room));
    x = slice(wholes.back(), step.start, step.inner);
  }
  for (int64_t i = steps_.size() - 1; i >= 0; --i) {
    const Step& step = steps_[i];
    part = resize(update(wholes[i], reshape(part, step.inner), step.start), step.outer);
  }
  // A flat value says nothing about its use, so the shape of the write is the better one.
  return stored.rank() == 1 && steps_.size() == 1 ? part : reshape(part, stored.shape());
}

}  // namespace tpu::device
