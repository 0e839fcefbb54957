// Pooling over the last `kRank` axes. The index of a maximum counts within those axes, flattened.
#include <ATen/Context.h>
#include <ATen/native/Pool.h>
#include <ATen/ops/adaptive_max_pool2d_backward_meta.h>
#include <ATen/ops/adaptive_max_pool2d_meta.h>
#include <ATen/ops/adaptive_max_pool3d_backward_meta.h>
#include <ATen/ops/adaptive_max_pool3d_meta.h>
#include <ATen/ops/avg_pool2d_backward_meta.h>
#include <ATen/ops/avg_pool2d_meta.h>
#include <ATen/ops/avg_pool3d_backward_meta.h>
#include <ATen/ops/avg_pool3d_meta.h>
#include <ATen/ops/fractional_max_pool2d_meta.h>
#include <ATen/ops/fractional_max_pool3d_meta.h>
#include <ATen/ops/max_pool2d_with_indices_meta.h>

#include "torch/ops/taps.h"

namespace tpu::ops {
namespace {

Dims last_sizes(V x, int64_t count) { return x.shape().slice(x.rank() - count, x.rank()); }

void require_images(V x, int64_t rank) {
  TORCH_CHECK((x.rank() == rank + 1 || x.rank() == rank + 2) && !last_sizes(x, rank).contains(0),
              current_origin(), ": Expected a ", rank + 1, "D or ", rank + 2,
              "D tensor with no empty spatial dimension, but got sizes ", to_sizes(x.shape()));
}

// `sizes` are those of the pooled axes.
void require_pooled(V y, V x, const Dims& sizes) {
  const Dims shape = with_last(x.shape(), sizes);
  TORCH_CHECK(y.shape() == shape, current_origin(), ": Expected a tensor of dimensions ",
              to_sizes(shape), ", like the result of pooling, but got ", to_sizes(y.shape()));
}

Slides windows(V x, int64_t rank, IntArrayRef size, IntArrayRef stride, IntArrayRef padding,
               IntArrayRef dilation, bool ceil_mode) {
  require_images(x, rank);
  Slides slides;
  for (int64_t i = 0; i < rank; ++i) {
    Slide s{nth(size, i), nth(stride.empty() ? size : stride, i), nth(dilation, i),
            nth(padding, i)};
    const int64_t length = x.size(i - rank);
    TORCH_CHECK(s.size > 0 && s.stride > 0 && s.dilation > 0, current_origin(),
                ": kernel size, dilation and stride must be greater than zero, but got ", size,
                ", ", dilation, " and ", stride);
    TORCH_CHECK(s.low <= s.size / 2,
                "pad should be at most half of kernel size, but got pad=", s.low,
                " and kernel_size=", s.size);
    const int64_t outputs =
        at::native::pooling_output_shape(length, s.size, s.low, s.stride, s.dilation, ceil_mode);
    TORCH_CHECK(outputs > 0, "Given input size: ", to_sizes(x.shape()),
                ". Output size is too small");
    // A window that has one place takes the same steps whatever its stride.
    if (s.span() == length && s.low == 0 && outputs == 1) s.stride = length;
    s.high = std::max<int64_t>((outputs - 1) * s.stride + s.span() - length - s.low, 0);
    slides.push_back(s);
  }
  return slides;
}

Value flat_positions(V x, int64_t rank) {
  const Dims sizes = last_sizes(x, rank);
  return broadcast_to(reshape(positions(product(sizes)), sizes), x.shape());
}

void plan_image(Call& call, size_t index, const Tensor& input, const Dims& shape,
                c10::ScalarType type) {
  call.define_output(index, to_sizes(shape), input.suggest_memory_format(), type);
}

template <int kRank>
Values max_pool(Call& call, const Tensor& self, IntArrayRef size, IntArrayRef stride,
                IntArrayRef padding, IntArrayRef dilation, bool ceil_mode) {
  const Value x = read(self);
  const Slides slides = windows(x, kRank, size, stride, padding, dilation, ceil_mode);
  TORCH_CHECK(x.size(-kRank - 1) > 0, current_origin(), ": Expected channels, but got sizes ",
              self.sizes());
  const Value greatest = pool(Op::Max, x, slides);
  plan_image(call, 0, self, greatest.shape(), self.scalar_type());
  plan_image(call, 1, self, greatest.shape(), c10::kLong);
  return {greatest, arg_pool(x, flat_positions(x, kRank), slides)};
}

// Puts each of `values` at its index, in images of `sizes`.
Value put_at_indices(Op combiner, V values, V indices, const Dims& sizes) {
  const Dims shape = with_last(values.shape(), sizes);
  TORCH_CHECK(indices.dtype() == DType::S64 && indices.shape() == values.shape(), current_origin(),
              " expected int64 indices of sizes ", to_sizes(values.shape()), ", but got ",
              info(indices.dtype()).name, to_sizes(indices.shape()));
  const Value blank = merge_last(zeros(shape, values.dtype()), sizes.size());
  const Value index =
      checked_index(merge_last(indices, sizes.size()), blank.size(-1), Negative::Invalid);
  return reshape(
      scatter(combiner, blank, all_axes(blank.rank()),
              coordinates_along(blank, blank.rank() - 1, index), merge_last(values, sizes.size())),
      shape);
}

template <int kRank>
Value scatter_gradient(V grad, V x, V indices) {
  require_images(x, kRank);
  return convert(put_at_indices(Op::Add, widen(grad), indices, last_sizes(x, kRank)), x.dtype());
}

// A TPU scatters single elements slowly. Where few windows overlap, each input instead looks at
// those that it is in.
template <int kRank>
Value max_pool_backward(Call& call, V grad, const Tensor& self, IntArrayRef size,
                        IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                        bool ceil_mode, V indices) {
  constexpr int64_t kMostOverlaps = 9;
  const Value x = read(self);
  const Slides slides = windows(x, kRank, size, stride, padding, dilation, ceil_mode);
  plan_image(call, 0, self, x.shape(), self.scalar_type());
  Dims overlaps, outputs;
  for (const Slide& s : slides) {
    overlaps.push_back((s.span() + s.stride - 1) / s.stride);
    outputs.push_back(s.positions(x.size(outputs.size() - kRank)));
  }
  for (V y : {grad, indices}) require_pooled(y, x, outputs);
  if (product(overlaps) > kMostOverlaps) return scatter_gradient<kRank>(grad, x, indices);

  // What each input finds in the window that is `steps` before the last one to reach it.
  const auto seen = [&](Value y, int64_t steps, double fill) {
    for (int64_t i = 0; i < kRank; steps /= overlaps[i++]) {
      const int64_t axis = x.rank() - kRank + i;
      Dims repeated = y.shape(), merged = y.shape();
      repeated.insert(axis + 1, slides[i].stride);
      merged[axis] *= slides[i].stride;
      const int64_t low = steps % overlaps[i] * slides[i].stride - slides[i].low;
      // More than any length needs, so that all lengths take the same steps.
      const int64_t high = slides[i].span() + slides[i].stride + slides[i].low;
      y = extend(reshape(broadcast_to(unsqueeze(y, axis + 1), repeated), merged), axis, low, high,
                 constant(fill, y.dtype()));
      y = narrow(y, axis, 0, x.size(axis));
    }
    return y;
  };
  const Value own = flat_positions(x, kRank), winners = convert(indices, own.dtype());
  Value total = constant(0, wide(x.dtype()));
  for (int64_t steps = product(overlaps) - 1; steps >= 0; --steps) {
    total = total + where(seen(winners, steps, -1) == own, widen(seen(grad, steps, 0)), 0);
  }
  return total;
}

template <int kRank>
Value max_unpool(Call& call, const Tensor& self, V indices, IntArrayRef sizes) {
  // Where two indices are equal, either element may stay.
  at::globalContext().alertNotDeterministic(kRank == 2 ? "max_unpooling2d_forward_out"
                                                       : "max_unpooling3d_forward_out");
  const Value x = read(self);
  require_images(x, kRank);
  TORCH_CHECK(sizes.size() == kRank && std::ranges::min(sizes) >= 0, current_origin(), " expected ",
              kRank, " sizes, but got ", sizes);
  plan_image(call, 0, self, with_last(x.shape(), to_dims(sizes)), self.scalar_type());
  return put_at_indices(Op::Select, x, indices, to_dims(sizes));
}

// What each window's sum is divided by.
Value divisors(V x, const Slides& slides, bool count_padding, std::optional<int64_t> divisor) {
  if (divisor) return size_like(x, *divisor);
  Value total = constant(1, DType::S32);
  for (int64_t i = 0; i < std::ssize(slides); ++i) {
    const Slide& s = slides[i];
    const int64_t length = x.size(i - std::ssize(slides)), margin = count_padding ? s.low : 0;
    const Value start =
        positions(s.positions(length)) * size_like(total, s.stride) - size_like(total, s.low);
    const Value inside =
        minimum(start + size_like(total, s.size), size_like(total, length + margin)) -
        maximum(start, size_like(total, -margin));
    total = unsqueeze(total, total.rank()) * inside;
  }
  return convert(total, x.dtype());
}

template <int kRank>
Value average_pool(V self, IntArrayRef size, IntArrayRef stride, IntArrayRef padding,
                   bool ceil_mode, bool count_padding, std::optional<int64_t> divisor) {
  const Value x = widen(self);
  const Slides slides = windows(x, kRank, size, stride, padding, 1, ceil_mode);
  return pool(Op::Add, x, slides) / divisors(x, slides, count_padding, divisor);
}

template <int kRank>
Value average_pool_backward(V grad, V x, IntArrayRef size, IntArrayRef stride, IntArrayRef padding,
                            bool ceil_mode, bool count_padding, std::optional<int64_t> divisor) {
  const Slides slides = windows(x, kRank, size, stride, padding, 1, ceil_mode);
  return apply_taps_transposed(
      widen(grad) / divisors(widen(x), slides, count_padding, divisor), last_sizes(x, kRank),
      [&](int64_t i, int64_t inputs, int64_t /*outputs*/) { return Taps::of(slides[i], inputs); });
}

// Output i covers the inputs from floor(i * ratio) up to ceil((i + 1) * ratio).
Taps adaptive_taps(int64_t inputs, int64_t outputs, DType dtype) {
  const int64_t parts = std::max<int64_t>(outputs, 1);
  const Dims shape{outputs, inputs / parts + (inputs % parts == 0 ? 0 : 2)};
  const Value i = iota(shape, 0, index_dtype(inputs * (outputs + 1)));
  const Value n = size_like(i, inputs), m = size_like(i, parts);
  const Value start = i * n / m, end = ((i + 1) * n + m - 1) / m,
              index = start + iota(shape, 1, i.dtype());
  return {where(index < end, index, -1), 1 / convert(end - start, dtype)};
}

TapsOf adaptive_averages(DType dtype) {
  return [dtype](int64_t /*axis*/, int64_t inputs, int64_t outputs) {
    return adaptive_taps(inputs, outputs, wide(dtype));
  };
}

template <int kRank>
Value adaptive_average_pool(Call& call, const Tensor& self, IntArrayRef sizes) {
  const Value x = floating(read(self));
  require_images(x, kRank);
  TORCH_CHECK(sizes.size() == kRank && std::ranges::min(sizes) >= 0, current_origin(), " expected ",
              kRank, " sizes, but got ", sizes);
  plan_image(call, 0, self, with_last(x.shape(), to_dims(sizes)), self.scalar_type());
  return apply_taps(x, to_dims(sizes), adaptive_averages(x.dtype()));
}

template <int kRank>
Value adaptive_average_pool_backward(Call& call, V grad, const Tensor& self) {
  const Value x = read(self);
  require_images(x, kRank);
  TORCH_CHECK(grad.rank() == x.rank(), current_origin(), ": Expected dimensions ", x.rank(),
              " for grad_output, but got dimensions ", grad.rank());
  TORCH_CHECK(!last_sizes(grad, kRank).contains(0), current_origin(),
              ": Expected grad_output to have non-zero size for non-batch dimensions, but got ",
              to_sizes(grad.shape()));
  require_pooled(grad, x, last_sizes(grad, kRank));
  plan_image(call, 0, self, x.shape(), self.scalar_type());
  return apply_taps_transposed(widen(grad), last_sizes(x, kRank), adaptive_averages(x.dtype()));
}

// Pools one axis at a time. `collect` gives [..., outputs, taps, ...] in place of an axis.
template <class Collect>
Values separable_max(V x, int64_t rank, const Collect& collect) {
  Value greatest = x, index = flat_positions(x, rank);
  for (int64_t i = rank - 1; i >= 0; --i) {
    const int64_t axis = x.rank() - rank + i;
    const Value values = collect(greatest, i, axis), labels = collect(index, i, axis);
    greatest = amax(values, {axis + 1});
    const Value first =
        amin(where((values == unreduce(greatest, values, {axis + 1})) & (labels >= 0), labels,
                   highest(labels.dtype())),
             {axis + 1});
    index = where(isnan(greatest), amax(where(isnan(values), labels, 0), {axis + 1}), first);
  }
  return {greatest, index};
}

template <int kRank>
Values adaptive_max_pool(V x, IntArrayRef sizes) {
  return separable_max(x, kRank, [&](V y, int64_t i, int64_t axis) {
    return adaptive_taps(x.size(axis), sizes[i], DType::F32).collect(y, axis, lowest(y.dtype()));
  });
}

// Graham, "Fractional max-pooling" (2014). Each image has its own random shift along each axis.
template <int kRank>
Values fractional_max_pool(V self, IntArrayRef size, IntArrayRef outputs, V samples) {
  const Value x = self.rank() == kRank + 1 ? unsqueeze(self, 0) : self;
  TORCH_CHECK(samples.rank() == 3 && samples.dtype() == x.dtype() && samples.size(0) >= x.size(0) &&
                  samples.size(1) == x.size(1) && samples.size(2) == kRank,
              current_origin(), ": Expect _random_samples of sizes [", x.size(0), ", ", x.size(1),
              ", ", kRank, "] and of the input's dtype, but got ", to_sizes(samples.shape()));
  return separable_max(x, kRank, [&](V y, int64_t i, int64_t axis) {
    // The samples for two dimensions list the width first.
    const Value shift =
        widen(slice(samples, {0, 0, kRank == 2 ? 1 - i : i}, {x.size(0), x.size(1), 1}));
    const Value step = iota({outputs[i]}, 0, shift.dtype()),
                room = size_like(shift, x.size(axis) - size[i]);
    const Value last = size_like(shift, outputs[i] - 1);
    const Value ratio = like(shift, static_cast<double>(x.size(axis) - size[i]) /
                                        static_cast<double>(std::max<int64_t>(outputs[i] - 1, 1)));
    const Value start =
        where(step == last, room, floor((step + shift) * ratio) - floor(shift * ratio));
    const Value taps = unsqueeze(convert(start, DType::S32), 3) + positions(size[i]);
    const Value picked =
        gather(y, {0, 1, axis},
               {iota(taps.shape(), 0, DType::S32), iota(taps.shape(), 1, DType::S32), taps});
    return move_axis(move_axis(picked, 3, axis + 1), 2, axis);
  });
}

template <int kRank>
Value fractional_max_pool_backward(V grad, V x, IntArrayRef /*size*/, IntArrayRef outputs,
                                   V indices) {
  require_images(x, kRank);
  TORCH_CHECK(grad.shape() == with_last(x.shape(), to_dims(outputs)), current_origin(),
              ": gradOutput sizes unexpected: ", to_sizes(grad.shape()), " for outputs of ",
              outputs);
  return scatter_gradient<kRank>(grad, x, indices);
}

const OpFamily kPooling([] {
  structured<structured_max_pool2d_with_indices>("max_pool2d_with_indices", max_pool<2>);
  lower("max_pool3d_with_indices", max_pool<3>);
  lower("max_pool2d_with_indices_backward", max_pool_backward<2>);
  lower("max_pool3d_with_indices_backward", max_pool_backward<3>);
  lower("max_unpool2d", max_unpool<2>);
  lower("max_unpool3d", max_unpool<3>);

  structured<structured_avg_pool2d>("avg_pool2d", average_pool<2>);
  structured<structured_avg_pool3d>("avg_pool3d", average_pool<3>);
  structured<structured_avg_pool2d_backward>("avg_pool2d_backward", average_pool_backward<2>);
  structured<structured_avg_pool3d_backward>("avg_pool3d_backward", average_pool_backward<3>);

  lower("_adaptive_avg_pool2d", adaptive_average_pool<2>);
  lower("_adaptive_avg_pool3d", adaptive_average_pool<3>);
  lower("adaptive_avg_pool2d.out", adaptive_average_pool<2>);
  lower("adaptive_avg_pool3d.out", adaptive_average_pool<3>);
  lower("_adaptive_avg_pool2d_backward", adaptive_average_pool_backward<2>);
  lower("_adaptive_avg_pool3d_backward", adaptive_average_pool_backward<3>);
  lower("adaptive_avg_pool3d_backward.grad_input", adaptive_average_pool_backward<3>);
  structured<structured_adaptive_max_pool2d>("adaptive_max_pool2d", adaptive_max_pool<2>);
  structured<structured_adaptive_max_pool3d>("adaptive_max_pool3d", adaptive_max_pool<3>);
  structured<structured_adaptive_max_pool2d_backward>("adaptive_max_pool2d_backward",
                                                      scatter_gradient<2>);
  structured<structured_adaptive_max_pool3d_backward>("adaptive_max_pool3d_backward",
                                                      scatter_gradient<3>);

  structured<structured_fractional_max_pool2d>("fractional_max_pool2d", fractional_max_pool<2>);
  structured<structured_fractional_max_pool3d>("fractional_max_pool3d", fractional_max_pool<3>);
  lower("fractional_max_pool2d_backward", fractional_max_pool_backward<2>);
  lower("fractional_max_pool3d_backward", fractional_max_pool_backward<3>);
});

}  // namespace
}  // namespace tpu::ops
