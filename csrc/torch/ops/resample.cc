// Resizing images, padding them with their own contents, and sampling them on a grid.
#include <ATen/native/GridSamplerUtils.h>
#include <ATen/ops/_upsample_bicubic2d_aa_backward_meta.h>
#include <ATen/ops/_upsample_bicubic2d_aa_meta.h>
#include <ATen/ops/_upsample_bilinear2d_aa_backward_meta.h>
#include <ATen/ops/_upsample_bilinear2d_aa_meta.h>
#if __has_include(<ATen/ops/_upsample_lanczos2d_aa_meta.h>)
#define TORCH_HAS_LANCZOS
#include <ATen/ops/_upsample_lanczos2d_aa_backward_meta.h>
#include <ATen/ops/_upsample_lanczos2d_aa_meta.h>
#endif
#include <ATen/ops/_upsample_nearest_exact1d_backward_meta.h>
#include <ATen/ops/_upsample_nearest_exact1d_meta.h>
#include <ATen/ops/_upsample_nearest_exact2d_backward_meta.h>
#include <ATen/ops/_upsample_nearest_exact2d_meta.h>
#include <ATen/ops/_upsample_nearest_exact3d_backward_meta.h>
#include <ATen/ops/_upsample_nearest_exact3d_meta.h>
#include <ATen/ops/upsample_bicubic2d_backward_meta.h>
#include <ATen/ops/upsample_bicubic2d_meta.h>
#include <ATen/ops/upsample_bilinear2d_backward_meta.h>
#include <ATen/ops/upsample_bilinear2d_meta.h>
#include <ATen/ops/upsample_linear1d_backward_meta.h>
#include <ATen/ops/upsample_linear1d_meta.h>
#include <ATen/ops/upsample_nearest1d_backward_meta.h>
#include <ATen/ops/upsample_nearest1d_meta.h>
#include <ATen/ops/upsample_nearest2d_backward_meta.h>
#include <ATen/ops/upsample_nearest2d_meta.h>
#include <ATen/ops/upsample_nearest3d_backward_meta.h>
#include <ATen/ops/upsample_nearest3d_meta.h>
#include <ATen/ops/upsample_trilinear3d_backward_meta.h>
#include <ATen/ops/upsample_trilinear3d_meta.h>

#include <cmath>
#include <numbers>

#include "torch/ops/taps.h"

namespace tpu::ops {
namespace {

// Interpolation kernels, as functions of the distance from the point that is sampled.

Value triangle(V distance) { return maximum(1 - abs(distance), 0); }

// Keys, "Cubic convolution interpolation for digital image processing" (1981).
constexpr double kSharp = -0.75, kSmooth = -0.5;

Value cubic(V distance, double a) {
  const Value d = abs(distance);
  return where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1,
               where(d < 2, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, 0));
}

Value cubic_slope(V distance, double a) {
  const Value d = abs(distance);
  return sign(distance) *
         where(d < 1, (3 * (a + 2) * d - 2 * (a + 3)) * d, (3 * a * d - 10 * a) * d + 8 * a);
}

Value lanczos(V distance) {
  const Value angle = std::numbers::pi * distance;
  return where(distance == 0, 1,
               where(abs(distance) < 3, 3 * sin(angle) * sin(angle / 3) / (angle * angle), 0));
}

enum class Filter : uint8_t {
  Nearest,
  NearestExact,
  Linear,
  Cubic,
  SmoothLinear,
  SmoothCubic,
  Lanczos
};

// The filter is stretched when shrinking, so that it averages over all the inputs.
Taps antialiased_taps(Filter filter, double ratio, int64_t inputs, int64_t outputs, DType dtype) {
  const double stretch = std::max(ratio, 1.0);
  const double reach = stretch * (filter == Filter::SmoothLinear  ? 1
                                  : filter == Filter::SmoothCubic ? 2
                                                                  : 3);
  const Dims shape{outputs, 2 * static_cast<int64_t>(std::ceil(reach)) + 1};
  const Value centre = (iota(shape, 0, dtype) + 0.5) * scalar(ratio, dtype);
  const Value index =
      maximum(trunc(centre - scalar(reach, dtype) + 0.5), 0) + iota(shape, 1, dtype);
  const Value used =
      index < minimum(trunc(centre + scalar(reach, dtype) + 0.5), size_like(index, inputs));
  const Value distance = (index - centre + 0.5) / scalar(stretch, dtype);
  const Value weight = where(used,
                             filter == Filter::SmoothLinear  ? triangle(distance)
                             : filter == Filter::SmoothCubic ? cubic(distance, kSmooth)
                                                             : lanczos(distance),
                             0);
  const Value total = unsqueeze(sum(weight, {1}), 1);
  return {convert(where(used, index, -1), DType::S32), weight / where(total == 0, 1, total)};
}

Taps resizing_taps(Filter filter, bool align_corners, double scale, int64_t inputs, int64_t outputs,
                   DType dtype) {
  const auto in = static_cast<double>(inputs), out = static_cast<double>(outputs);
  const double ratio = align_corners ? (outputs > 1 ? (in - 1) / (out - 1) : 0)
                       : scale > 0   ? 1 / scale
                                     : in / out;
  const bool cubic_taps = filter == Filter::Cubic;
  if (inputs == outputs && !cubic_taps && (filter >= Filter::Linear || ratio == 1)) {
    return {iota({outputs, 1}, 0, DType::S32)};
  }
  if (filter >= Filter::SmoothLinear)
    return antialiased_taps(filter, ratio, inputs, outputs, dtype);
  const auto clamped = [&](V index) {
    return convert(clamp(index, constant(0, dtype), size_like(index, inputs - 1)), DType::S32);
  };
  if (filter < Filter::Linear) {
    // Other factors are rounded, which may move an edge.
    for (const int64_t factor : {2, 4, 8}) {
      if (scale == static_cast<double>(factor) && outputs == factor * inputs)
        return {.repeats = factor};
    }
    // In float32 for every dtype, which decides where the edges fall.
    const Value output = iota({outputs, 1}, 0, DType::F32) + (filter == Filter::Nearest ? 0 : 0.5);
    return {clamped(convert(floor(output * scalar(ratio, DType::F32)), dtype))};
  }
  const Dims shape{outputs, cubic_taps ? 4 : 2};
  const Value output = iota(shape, 0, dtype), step = scalar(ratio, dtype);
  Value source = align_corners ? output * step : (output + 0.5) * step - 0.5;
  if (!cubic_taps) source = maximum(source, 0);
  const Value index = floor(source) + iota(shape, 1, dtype) - (cubic_taps ? 1 : 0);
  return {clamped(index), cubic_taps ? cubic(source - index, kSharp) : triangle(source - index)};
}

// The arguments from `first` on are align_corners, unless the filter is nearest, and the scales.
TapsOf resizing(const Call& call, Filter filter, size_t first, DType dtype) {
  const bool has_corners = filter >= Filter::Linear;
  const bool align_corners = has_corners && call.argument(first).toBool();
  return [=, &call](int64_t axis, int64_t inputs, int64_t outputs) {
    const auto scale = call.argument(first + (has_corners ? 1 : 0) + axis).toOptional<double>();
    return resizing_taps(filter, align_corners, scale.value_or(0), inputs, outputs,
                         dtype == DType::F64 ? dtype : DType::F32);
  };
}

template <Filter kFilter>
Value upsample(Call& call, V x, IntArrayRef sizes) {
  const TapsOf taps = resizing(call, kFilter, 2, x.dtype());
  if (kFilter < Filter::Linear) return apply_taps(x, to_dims(sizes), taps);
  if (x.dtype() != DType::U8) return apply_taps(floating(x), to_dims(sizes), taps);
  // Bytes are rounded after each axis, as image libraries do.
  Value y = x;
  for (int64_t i = std::ssize(sizes) - 1; i >= 0; --i) {
    y = taps(i, y.size(2 + i), sizes[i]).apply(convert(y, DType::F32), 2 + i);
    y = clamp(floor(y + 0.5), 0, 255);
  }
  return y;
}

template <Filter kFilter>
Value upsample_backward(Call& call, V grad, IntArrayRef /*sizes*/, IntArrayRef input_sizes) {
  return apply_taps_transposed(widen(grad), to_dims(input_sizes.slice(2)),
                               resizing(call, kFilter, 3, grad.dtype()));
}

template <class Meta, class BackwardMeta, Filter kFilter>
void resize_op(const std::string& name) {
  structured<Meta>(name.c_str(), upsample<kFilter>);
  structured<BackwardMeta>((name + "_backward").c_str(), upsample_backward<kFilter>);
}

enum class Border : uint8_t { Reflect, Replicate };

// `padding` gives the two ends of the last axis first.
TapsOf bordered(Border border, IntArrayRef padding) {
  return [=](int64_t axis, int64_t inputs, int64_t outputs) {
    const Value zero = constant(0, DType::S32), last = size_like(zero, inputs - 1);
    const Value index =
        iota({outputs, 1}, 0, DType::S32) - size_like(zero, padding[padding.size() - 2 * axis - 2]);
    return Taps{border == Border::Reflect ? last - abs(last - abs(index))
                                          : clamp(index, zero, last)};
  };
}

template <Border kBorder, int kRank>
Value pad(Call& call, const Tensor& self, IntArrayRef padding) {
  TORCH_CHECK(padding.size() == 2 * size_t{kRank}, "padding size is expected to be ", 2 * kRank,
              ", but got: ", padding.size());
  TORCH_CHECK((self.dim() == kRank + 1 || self.dim() == kRank + 2) &&
                  !to_dims(self.sizes().slice(self.dim() - kRank - 1)).contains(0),
              "Expected ", kRank + 1, "D or ", kRank + 2,
              "D (batch mode) tensor with possibly 0 batch size and other non-zero dimensions for "
              "input, but got: ",
              self.sizes());
  Dims sizes;
  for (int64_t i = kRank - 1; i >= 0; --i) {
    const int64_t size = self.size(-1 - i), low = padding[2 * i], high = padding[2 * i + 1];
    TORCH_CHECK(
        kBorder == Border::Replicate || std::max(low, high) < size,
        "Padding size should be less than the corresponding input dimension, but got: padding (",
        low, ", ", high, ") of input ", self.sizes());
    TORCH_CHECK(low + size + high > 0, "input ", self.sizes(), " is too small for padding ",
                padding);
    sizes.push_back(low + size + high);
  }
  const Value y = apply_taps(read(self), sizes, bordered(kBorder, padding));
  call.define_output(
      0, to_sizes(y.shape()),
      self.dim() == kRank + 2 ? self.suggest_memory_format() : c10::MemoryFormat::Contiguous,
      self.scalar_type());
  return y;
}

template <Border kBorder>
Value pad_backward(V grad, V x, IntArrayRef padding) {
  const int64_t rank = std::min<int64_t>(std::ssize(padding) / 2, x.rank());
  return convert(apply_taps_transposed(widen(grad), x.shape().slice(x.rank() - rank, x.rank()),
                                       bordered(kBorder, padding)),
                 x.dtype());
}

using Interpolation = at::native::detail::GridSamplerInterpolation;
using GridPadding = at::native::detail::GridSamplerPadding;

// The elements that each point of a grid mixes, as [batch, points, taps].
class Stencil {
 public:
  Stencil(const Tensor& input, const Tensor& grid, int64_t mode, int64_t padding,
          bool align_corners)
      : mode_(static_cast<Interpolation>(mode)),
        padding_(static_cast<GridPadding>(padding)),
        align_corners_(align_corners) {
    at::native::check_grid_sampler_common(input, grid);
    TORCH_CHECK(input.dim() == grid.dim() && input.scalar_type() == grid.scalar_type(),
                "grid_sampler(): expected input and grid of one rank and dtype, but got ",
                input.scalar_type(), input.sizes(), " and ", grid.scalar_type(), grid.sizes());
    const int64_t rank = input.dim() - 2;
    TORCH_CHECK(rank == 2 || mode_ != Interpolation::Bicubic,
                "grid_sampler(): bicubic interpolation only supports 4D input");
    const Dims shape{grid.size(0), product(to_dims(grid.sizes().slice(1, rank))), 1};
    const Value points = reshape(floating(read(grid)), {shape[0], shape[1], rank});
    index_ = zeros(shape, index_dtype(product(to_dims(input.sizes().slice(2)))));
    inside_ = index_ == 0;
    weight = convert(inside_, points.dtype());
    // A point lists its coordinates from the last axis to the first.
    for (int64_t i = 0; i < rank; ++i)
      add_axis(narrow(points, 2, rank - 1 - i, 1), input.size(2 + i));
  }

  // From [batch, channels, elements] to [batch, points, taps, channels], and its transpose.
  Value collect(V images) const {
    return where(unsqueeze(inside_, 3), gather(images, {0, 2}, coordinates()), 0);
  }
  Value deposit(V collected, const Dims& shape) const {
    return scatter(Op::Add, zeros(shape, collected.dtype()), {0, 2}, coordinates(), collected);
  }

  Value weight;
  Values slopes;  // Of the weight, by each coordinate of a point.

 private:
  struct Coordinate {
    Value at, slope;
  };

  Values coordinates() const { return {positions(index_, 0), where(inside_, index_, -1)}; }

  Coordinate keep_inside(Coordinate c, int64_t size) const {
    if (padding_ == GridPadding::Zeros) return c;
    const Value last = size_like(c.at, size - 1);
    if (padding_ == GridPadding::Reflection) {
      const double low = align_corners_ ? 0 : -0.5;
      const Value span = last - 2 * low, distance = abs(c.at - low), rest = distance % span;
      const Value mirrored = floor(distance / span) % 2 != 0;
      c = {where(span == 0, 0, where(mirrored, span - rest, rest) + low),
           where(mirrored ^ (c.at < low), -c.slope, c.slope)};
    }
    return {where(c.at > 0, minimum(c.at, last), 0), where((c.at > 0) & (c.at < last), c.slope, 0)};
  }

  void add_axis(V unit, int64_t size) {
    const Value half = size_like(unit, align_corners_ ? size - 1 : size) / 2;
    Coordinate c{(unit + 1) * half - (align_corners_ ? 0 : 0.5), half};
    Value tap, own_weight, own_slope;
    if (mode_ == Interpolation::Bicubic) {
      tap = floor(c.at) + iota({4}, 0, unit.dtype()) - 1;
      own_weight = cubic(c.at - tap, kSharp);
      own_slope = cubic_slope(c.at - tap, kSharp) * c.slope;
      tap = keep_inside({tap, half}, size).at;
    } else if (c = keep_inside(c, size); mode_ == Interpolation::Bilinear) {
      const Value side = iota({2}, 0, unit.dtype());
      tap = floor(c.at) + side;
      own_weight = 1 - abs(c.at - tap);
      own_slope = broadcast_to((2 * side - 1) * c.slope, tap.shape());
    } else {
      tap = round(c.at);
      own_slope = zeros(tap.shape(), tap.dtype());
      own_weight = own_slope + 1;
    }
    // Every tap so far is paired with every tap of this axis.
    const auto pair = [](Op op, V before, V own) {
      return merge_last(binary(op, unsqueeze(before, 3), unsqueeze(own, 2)), 2);
    };
    index_ = pair(Op::Add, index_ * size_like(index_, size), convert(tap, index_.dtype()));
    inside_ = pair(Op::And, inside_, (tap >= 0) & (tap < size_like(tap, size)));
    for (Value& slope : slopes) slope = pair(Op::Mul, slope, own_weight);
    slopes.insert(0, pair(Op::Mul, weight, own_slope));
    weight = pair(Op::Mul, weight, own_weight);
  }

  Interpolation mode_;
  GridPadding padding_;
  bool align_corners_;
  Value index_, inside_;
};

Value images_of(V x) { return merge_last(widen(x), x.rank() - 2); }

Value grid_sample(const Tensor& input, const Tensor& grid, int64_t mode, int64_t padding,
                  bool align_corners) {
  const Stencil stencil(input, grid, mode, padding, align_corners);
  const Value mixed =
      sum(stencil.collect(images_of(read(input))) * unsqueeze(stencil.weight, 3), {2});
  const Dims shape =
      with_last(to_dims(input.sizes()), to_dims(grid.sizes().slice(1, grid.dim() - 2)));
  return convert(reshape(swap_last_axes(mixed), shape), dtype_of(input));
}

Values grid_sample_backward(V output_grad, const Tensor& input, const Tensor& grid, int64_t mode,
                            int64_t padding, bool align_corners, std::array<bool, 2> wanted) {
  const Stencil stencil(input, grid, mode, padding, align_corners);
  const Value images = images_of(read(input)),
              grad = unsqueeze(swap_last_axes(images_of(output_grad)), 2);
  const Value input_grad = stencil.deposit(grad * unsqueeze(stencil.weight, 3), images.shape());
  const Value weight_grad = sum(grad * stencil.collect(images), {3});
  Values coordinates;
  for (V slope : stencil.slopes) coordinates.push_back(unsqueeze(sum(weight_grad * slope, {2}), 2));
  const auto as = [](const Tensor& model, V x) {
    return convert(reshape(x, to_dims(model.sizes())), dtype_of(model));
  };
  return {wanted[0] ? as(input, input_grad) : Value(), as(grid, concat(coordinates, 2))};
}

const OpFamily kResample([] {
  using enum Filter;
  resize_op<structured_upsample_nearest1d, structured_upsample_nearest1d_backward, Nearest>(
      "upsample_nearest1d");
  resize_op<structured_upsample_nearest2d, structured_upsample_nearest2d_backward, Nearest>(
      "upsample_nearest2d");
  resize_op<structured_upsample_nearest3d, structured_upsample_nearest3d_backward, Nearest>(
      "upsample_nearest3d");
  resize_op<structured__upsample_nearest_exact1d, structured__upsample_nearest_exact1d_backward,
            NearestExact>("_upsample_nearest_exact1d");
  resize_op<structured__upsample_nearest_exact2d, structured__upsample_nearest_exact2d_backward,
            NearestExact>("_upsample_nearest_exact2d");
  resize_op<structured__upsample_nearest_exact3d, structured__upsample_nearest_exact3d_backward,
            NearestExact>("_upsample_nearest_exact3d");
  resize_op<structured_upsample_linear1d, structured_upsample_linear1d_backward, Linear>(
      "upsample_linear1d");
  resize_op<structured_upsample_bilinear2d, structured_upsample_bilinear2d_backward, Linear>(
      "upsample_bilinear2d");
  resize_op<structured_upsample_trilinear3d, structured_upsample_trilinear3d_backward, Linear>(
      "upsample_trilinear3d");
  resize_op<structured_upsample_bicubic2d, structured_upsample_bicubic2d_backward, Cubic>(
      "upsample_bicubic2d");
  resize_op<structured__upsample_bilinear2d_aa, structured__upsample_bilinear2d_aa_backward,
            SmoothLinear>("_upsample_bilinear2d_aa");
  resize_op<structured__upsample_bicubic2d_aa, structured__upsample_bicubic2d_aa_backward,
            SmoothCubic>("_upsample_bicubic2d_aa");
#ifdef TORCH_HAS_LANCZOS
  resize_op<structured__upsample_lanczos2d_aa, structured__upsample_lanczos2d_aa_backward, Lanczos>(
      "_upsample_lanczos2d_aa");
#endif

  using enum Border;
  lower("reflection_pad1d", pad<Reflect, 1>);
  lower("reflection_pad2d", pad<Reflect, 2>);
  lower("reflection_pad3d", pad<Reflect, 3>);
  lower("replication_pad1d", pad<Replicate, 1>);
  lower("replication_pad2d", pad<Replicate, 2>);
  lower("replication_pad3d", pad<Replicate, 3>);
  lower("reflection_pad1d_backward", pad_backward<Reflect>);
  lower("reflection_pad2d_backward", pad_backward<Reflect>);
  lower("reflection_pad3d_backward", pad_backward<Reflect>);
  lower("replication_pad1d_backward", pad_backward<Replicate>);
  lower("replication_pad2d_backward", pad_backward<Replicate>);
  lower("replication_pad3d_backward", pad_backward<Replicate>);

  lower("grid_sampler_2d", grid_sample);
  lower("grid_sampler_3d", grid_sample);
  lower("grid_sampler_2d_backward", grid_sample_backward);
  lower("grid_sampler_3d_backward", grid_sample_backward);
});

}  // namespace
}  // namespace tpu::ops
