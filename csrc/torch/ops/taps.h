#pragma once

#include "torch/ops/common.h"

namespace tpu::ops {

// A linear map along one axis, in which each output is a weighted sum of a few inputs. Resampling,
// padding and average pooling are such maps along each axis in turn, and their gradients are the
// transposes.
struct Taps {
  Value index;   // [outputs, taps]. A negative one reads nothing.
  Value weight;  // Broadcast against `index`; optional.
  // If the map only repeats each input, how often. It then needs no index.
  int64_t repeats = 0;

  // `slide.size` taps for each position of a window. Those in its padding read nothing.
  static Taps of(const Slide& slide, int64_t inputs);

  // Gives [..., outputs, taps, ...] in place of `axis`.
  Value collect(V x, int64_t axis, V fill) const;
  // The transpose of collect.
  Value deposit(V collected, int64_t axis, int64_t inputs) const;

  Value apply(V x, int64_t axis) const;
  Value apply_transposed(V y, int64_t axis, int64_t inputs) const;
};

// Gives the taps of the last axes, from the number of an axis among them and its sizes.
using TapsOf = std::function<Taps(int64_t which, int64_t inputs, int64_t outputs)>;
Value apply_taps(V x, const Dims& outputs, const TapsOf& taps);
Value apply_taps_transposed(V y, const Dims& inputs, const TapsOf& taps);

}  // namespace tpu::ops
