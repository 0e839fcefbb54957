#include "ir/build/builder.h"
#include "support/error.h"

namespace tpu::ir {
namespace {

Dims slid_shape(const Dims& shape, const Slides& slides) {
  TPU_REQUIRE(!slides.empty() && std::ssize(slides) <= shape.size(),
              "cannot slide a window of rank ", std::ssize(slides), " over ", shape);
  Dims result = shape;
  int64_t axis = shape.size() - std::ssize(slides);
  for (const Slide& slide : slides) {
    result[axis] = slide.positions(shape[axis]);
    ++axis;
  }
  return result;
}

}  // namespace

int64_t Slide::positions(int64_t length) const {
  TPU_REQUIRE(size > 0 && stride > 0 && dilation > 0 && input_dilation > 0,
              "a window's size, stride and dilation must be positive, but got ", size, ", ", stride,
              " and ", dilation);
  const int64_t room = low + (length == 0 ? 0 : (length - 1) * input_dilation + 1) + high - span();
  return room < 0 ? 0 : room / stride + 1;
}

Value convolve(const Value& x, const Value& kernel, const Slides& slides, Precision precision,
               int64_t channel_groups, int64_t batch_groups) {
  require_kind(x.dtype(), info(Op::Convolve).accepts);
  bool fits = x.dtype() == kernel.dtype() && x.rank() == std::ssize(slides) + 2 &&
              kernel.rank() == x.rank() && channel_groups > 0 && batch_groups > 0 &&
              x.size(1) == kernel.size(1) * channel_groups && x.size(0) % batch_groups == 0 &&
              kernel.size(0) % (channel_groups * batch_groups) == 0;
  for (int64_t i = 0; fits && i < std::ssize(slides); ++i)
    fits = slides[i].size == kernel.size(i + 2);
  TPU_REQUIRE(fits, "cannot convolve ", info(x.dtype()).name, x.shape(), " with ",
              info(kernel.dtype()).name, kernel.shape(), " in ", channel_groups * batch_groups,
              " groups");
  Dims shape = slid_shape(x.shape(), slides);
  shape[0] /= batch_groups;
  shape[1] = kernel.size(0);
  if (x.numel() == 0 || product(shape) == 0) return zeros(shape, wide(x.dtype()));
  if (width(x.dtype()) < 4) precision = Precision::Default;
  return make(Op::Convolve, wide(x.dtype()), std::move(shape), {x, kernel},
              attr::Convolve{slides, precision, channel_groups, batch_groups});
}

Value pool(Op combiner, const Value& x, const Slides& slides) {
  require_kind(x.dtype(), info(Op::Pool).accepts);
  Dims shape = slid_shape(x.shape(), slides);
  if (x.numel() == 0 || product(shape) == 0)
    return broadcast_to(identity_of(combiner, x.dtype()), shape);
  return make(Op::Pool, x.dtype(), std::move(shape), {x}, attr::Pool{combiner, slides});
}

Value arg_pool(const Value& x, const Value& labels, const Slides& slides) {
  require_kind(x.dtype(), info(Op::ArgPool).accepts);
  require_kind(labels.dtype(), kSigned);
  Dims shape = slid_shape(x.shape(), slides);
  if (x.numel() == 0 || product(shape) == 0) return zeros(shape, labels.dtype());
  return make(Op::ArgPool, labels.dtype(), std::move(shape), {x, broadcast_to(labels, x.shape())},
              attr::Pool{Op::Max, slides});
}

}  // namespace tpu::ir
