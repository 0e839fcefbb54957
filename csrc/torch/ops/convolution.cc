// Convolutions, and the ops that cut tensors into windows. PyTorch has checked a convolution's
// arguments, and taken complex numbers apart, before it gets here.
#include <ATen/Context.h>
#include <ATen/native/im2col_shape_check.h>

#include "torch/ops/taps.h"

namespace tpu::ops {
namespace {

Dims spatial_axes(V x) { return all_axes(x.rank()).slice(2, x.rank()); }

Value swap_first_axes(V x) { return move_axis(x, 0, 1); }

// [outputs, inputs of a group, ...] becomes [inputs, outputs of a group, ...].
Value swap_channels(V kernel, int64_t groups) {
  Dims grouped = kernel.shape(), swapped = kernel.shape();
  grouped[0] /= groups;
  grouped.insert(0, groups);
  swapped[0] = groups * kernel.size(1);
  swapped[1] = kernel.size(0) / groups;
  return reshape(move_axis(reshape(kernel, grouped), 1, 2), swapped);
}

// [batch, channels, ...] becomes [batch, channels, taps..., positions...].
Value patches(V x, const Slides& slides) {
  Value windows = x;
  Dims order{0, 1};
  for (int64_t i = std::ssize(slides) - 1; i >= 0; --i) {
    windows = Taps::of(slides[i], x.size(2 + i)).collect(windows, 2 + i, constant(0, x.dtype()));
  }
  for (const int64_t first : {3, 2}) {
    for (int64_t i = 0; i < std::ssize(slides); ++i) order.push_back(first + 2 * i);
  }
  return transpose(windows, order);
}

// A convolution, which is a linear function of either its input or its kernel.
struct Convolution {
  Slides slides;
  int64_t groups;

  Convolution(V kernel, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
              int64_t group_count)
      : groups(group_count) {
    for (int64_t i = 0; i + 2 < kernel.rank(); ++i) {
      slides.push_back(
          {kernel.size(i + 2), nth(stride, i), nth(dilation, i), nth(padding, i), nth(padding, i)});
    }
  }

  Value apply(V x, V kernel, const Slides& along) const {
    if (is(x.dtype(), kFloat)) return convolve(x, kernel, along, convolution_precision(), groups);
    // Accelerators convolve floats only.
    const Value windows = patches(x, along);
    Dims shape{x.size(0), kernel.size(0)};
    shape.append(windows.shape().slice(x.rank(), windows.rank()));
    const int64_t rows = kernel.size(0) / groups, inner = kernel.numel() / kernel.size(0);
    const Value left =
        broadcast_to(reshape(kernel, {groups, rows, inner}), {x.size(0), groups, rows, inner});
    const Value right =
        reshape(windows, {x.size(0), groups, inner, product(shape.slice(2, x.rank()))});
    return reshape(matmul(left, right, Precision::Highest), shape);
  }

  Value forward(V x, V kernel) const { return apply(x, kernel, slides); }

  Value to_input(V y, V kernel, const Dims& input_shape) const {
    Slides back;
    for (const Slide& s : slides) {
      const int64_t axis = 2 + back.size(), spread = (y.size(axis) - 1) * s.stride + 1;
      back.push_back({s.size, 1, s.dilation, s.span() - 1 - s.low,
                      input_shape[axis] + s.low - spread, s.stride});
    }
    return apply(y, reverse(swap_channels(kernel, groups), spatial_axes(kernel)), back);
  }

  // The batch takes the place of the channels, and `y` that of the kernel.
  Value to_kernel(V y, V x) const {
    Slides across;
    for (const Slide& s : slides) {
      const int64_t axis = 2 + across.size(), reach = (y.size(axis) - 1) * s.stride + s.span();
      across.push_back({y.size(axis), s.dilation, s.stride, s.low, reach - x.size(axis) - s.low});
    }
    return swap_first_axes(convolve(swap_first_axes(x), swap_first_axes(y), across,
                                    convolution_precision(), 1, groups));
  }
};

c10::MemoryFormat format_of(const Tensor& input, const Tensor& weight) {
  const c10::MemoryFormat format = input.suggest_memory_format();
  return format != c10::MemoryFormat::Contiguous ? format : weight.suggest_memory_format();
}

// PyTorch checks this on the way here, but the op can be called directly.
void require_ranks(const Tensor& input, const Tensor& weight, int64_t groups) {
  TORCH_CHECK(
      input.dim() >= 3 && input.dim() == weight.dim() && groups > 0, current_origin(),
      " expected an input and a weight of one rank, at least 3, and some groups, but got sizes ",
      input.sizes(), " and ", weight.sizes(), ", and ", groups);
}

Value convolution(Call& call, const Tensor& input, const Tensor& weight, V bias, IntArrayRef stride,
                  IntArrayRef padding, IntArrayRef dilation, bool transposed,
                  IntArrayRef output_padding, int64_t groups) {
  require_ranks(input, weight, groups);
  const Value x = read(input), kernel = read(weight);
  TORCH_CHECK(x.dtype() == kernel.dtype(), "Input type (", input.scalar_type(),
              ") and weight type (", weight.scalar_type(), ") should be the same");
  TORCH_CHECK(!bias || x.dtype() == bias.dtype(), "Input type (", input.scalar_type(),
              ") and bias type (", info(bias.dtype()).name, ") should be the same");
  const Convolution map(kernel, stride, padding, dilation, groups);
  Dims shape = x.shape();
  for (int64_t i = 0; transposed && i < std::ssize(map.slides); ++i) {
    const Slide& s = map.slides[i];
    TORCH_CHECK(nth(output_padding, i) < std::max(s.stride, s.dilation),
                "output padding must be smaller than either stride or dilation, but got ",
                output_padding);
    shape[2 + i] = (x.size(2 + i) - 1) * s.stride + s.span() - 2 * s.low + nth(output_padding, i);
    TORCH_CHECK(shape[2 + i] > 0, "Given input size ", input.sizes(),
                ", the output size is too small");
  }
  const Value y = transposed ? map.to_input(x, kernel, shape) : map.forward(x, kernel);
  call.define_output(0, to_sizes(y.shape()), format_of(input, weight), input.scalar_type());
  return bias ? y + broadcast(widen(bias), y.shape(), {1}) : y;
}

Values convolution_backward(Call& call, V grad, const Tensor& input, const Tensor& weight,
                            IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                            bool transposed, IntArrayRef /*output_padding*/, int64_t groups,
                            std::array<bool, 3> wanted) {
  require_ranks(input, weight, groups);
  const Value x = read(input), kernel = read(weight);
  const Convolution map(kernel, stride, padding, dilation, groups);
  Values grads(3, Value());
  if (wanted[0]) {
    call.define_output(0, input.sizes(), format_of(input, weight), input.scalar_type());
    grads[0] = transposed ? resize(map.forward(grad, kernel), x.shape())
                          : map.to_input(grad, kernel, x.shape());
  }
  if (wanted[1]) {
    call.define_output(1, weight.sizes(), format_of(input, weight), weight.scalar_type());
    grads[1] = transposed ? map.to_kernel(x, grad) : map.to_kernel(grad, x);
  }
  if (wanted[2]) grads[2] = convert(sum(widen(grad), other_axes(x, {1})), x.dtype());
  return grads;
}

Slides image_slides(IntArrayRef size, IntArrayRef dilation, IntArrayRef padding,
                    IntArrayRef stride) {
  Slides slides;
  for (const int64_t i : {0, 1}) {
    TORCH_CHECK(
        size.size() == 2 && dilation.size() == 2 && padding.size() == 2 && stride.size() == 2,
        current_origin(), " expected kernel_size, dilation, padding and stride of 2 numbers each");
    slides.push_back({size[i], stride[i], dilation[i], padding[i], padding[i]});
  }
  return slides;
}

Value image_to_columns(const Tensor& self, IntArrayRef size, IntArrayRef dilation,
                       IntArrayRef padding, IntArrayRef stride) {
  const Slides slides = image_slides(size, dilation, padding, stride);
  at::native::im2col_shape_check(self, Tensor(), size[0], size[1], dilation[0], dilation[1],
                                 padding[0], padding[1], stride[0], stride[1]);
  const Value x = read(self.dim() == 3 ? self.unsqueeze(0) : self);
  const Value windows = merge_last(patches(x, slides), 2);
  const Value columns =
      reshape(windows, {x.size(0), x.size(1) * size[0] * size[1], windows.size(-1)});
  return self.dim() == 3 ? squeeze(columns, 0) : columns;
}

Value columns_to_image(const Tensor& self, IntArrayRef image, IntArrayRef size,
                       IntArrayRef dilation, IntArrayRef padding, IntArrayRef stride) {
  const Slides slides = image_slides(size, dilation, padding, stride);
  TORCH_CHECK(image.size() == 2, "It is expected output_size equals to 2, but got size ",
              image.size());
  at::native::col2im_shape_check(self, Tensor(), image[0], image[1], size[0], size[1], dilation[0],
                                 dilation[1], padding[0], padding[1], stride[0], stride[1]);
  const Value x = read(self.dim() == 2 ? self.unsqueeze(0) : self);
  Value y = reshape(widen(x), {x.size(0), x.size(1) / (size[0] * size[1]), size[0], size[1],
                               slides[0].positions(image[0]), slides[1].positions(image[1])});
  y = transpose(y, {0, 1, 4, 2, 5, 3});
  for (const int64_t i : {0, 1}) y = Taps::of(slides[i], image[i]).deposit(y, 2 + i, image[i]);
  return convert(self.dim() == 2 ? squeeze(y, 0) : y, x.dtype());
}

Value unfold_backward(V grad, IntArrayRef sizes, int64_t dim, int64_t size, int64_t step) {
  if (sizes.empty()) return sum(grad);
  const int64_t axis = c10::maybe_wrap_dim(dim, std::ssize(sizes));
  if (grad.numel() == 0) return zeros(to_dims(sizes), grad.dtype());
  const Value windows = move_axis(widen(grad), grad.rank() - 1, axis + 1);
  return convert(Taps::of({size, step}, sizes[axis]).deposit(windows, axis, sizes[axis]),
                 grad.dtype());
}

const OpFamily kConvolution([] {
  lower("convolution_overrideable", convolution);
  lower("convolution_backward_overrideable", convolution_backward);
  lower("im2col", image_to_columns);
  lower("col2im", columns_to_image);
  lower("unfold_backward", unfold_backward);
});

}  // namespace
}  // namespace tpu::ops
