#include "torch/ops/taps.h"

namespace tpu::ops {
namespace {

// Lays `per_tap`, which broadcasts to [outputs, taps], over collected values.
Value over(V collected, int64_t axis, V per_tap) {
  const Dims axes{axis, axis + 1};
  return broadcast(broadcast_to(per_tap, select_axes(collected.shape(), axes)), collected.shape(),
                   axes);
}

Value weighted(V collected, int64_t axis, V weight) {
  return weight ? collected * over(collected, axis, convert(weight, collected.dtype())) : collected;
}

}  // namespace

Taps Taps::of(const Slide& slide, int64_t inputs) {
  const Dims shape{slide.positions(inputs), slide.size};
  const Value output = iota(shape, 0, DType::S32), tap = iota(shape, 1, DType::S32);
  const Value spread = output * size_like(tap, slide.stride) +
                       tap * size_like(tap, slide.dilation) - size_like(tap, slide.low);
  const Value gap = size_like(tap, slide.input_dilation), index = spread / gap;
  return {where((spread % gap == 0) & (index < size_like(tap, inputs)), index, -1)};
}

Value Taps::collect(V x, int64_t axis, V fill) const {
  const Value collected = gather(x, {axis}, {index});
  return where(over(collected, axis, index >= 0), collected, fill);
}

Value Taps::deposit(V collected, int64_t axis, int64_t inputs) const {
  Dims shape = remove_axes(collected.shape(), {axis});
  shape[axis] = inputs;
  return scatter(Op::Add, zeros(shape, collected.dtype()), {axis}, {index}, collected);
}

Value Taps::apply(V x, int64_t axis) const {
  if (repeats > 0) {
    Dims apart = x.shape(), merged = x.shape();
    apart.insert(axis + 1, repeats);
    merged[axis] *= repeats;
    return reshape(broadcast_to(unsqueeze(x, axis + 1), apart), merged);
  }
  const Value terms = weighted(collect(x, axis, constant(0, x.dtype())), axis, weight);
  return index.size(1) == 1 ? squeeze(terms, axis + 1) : sum(terms, {axis + 1});
}

Value Taps::apply_transposed(V y, int64_t axis, int64_t inputs) const {
  Dims shape = y.shape();
  if (repeats > 0) {
    shape[axis] = inputs;
    shape.insert(axis + 1, repeats);
    return sum(reshape(y, shape), {axis + 1});
  }
  shape.insert(axis + 1, index.size(1));
  return deposit(weighted(broadcast_to(unsqueeze(y, axis + 1), shape), axis, weight), axis, inputs);
}

Value apply_taps(V x, const Dims& outputs, const TapsOf& taps) {
  const int64_t first = with_last(x.shape(), outputs).size() - outputs.size();
  Value y = x;
  for (int64_t i = outputs.size() - 1; i >= 0; --i)
    y = taps(i, y.size(first + i), outputs[i]).apply(y, first + i);
  return y;
}

Value apply_taps_transposed(V y, const Dims& inputs, const TapsOf& taps) {
  const int64_t first = with_last(y.shape(), inputs).size() - inputs.size();
  Value x = y;
  for (int64_t i = 0; i < inputs.size(); ++i) {
    x = taps(i, inputs[i], x.size(first + i)).apply_transposed(x, first + i, inputs[i]);
  }
  return x;
}

}  // namespace tpu::ops
