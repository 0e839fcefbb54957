// Losses and their derivatives.
#include <ATen/core/Reduction.h>
#include <ATen/ops/nll_loss_backward_meta.h>
#include <ATen/ops/nll_loss_forward_meta.h>

#include "ops/common.h"

namespace tpu::ops {
namespace {

Value reduce_loss(V loss, int64_t reduction) {
  if (reduction == at::Reduction::None) return loss;
  return reduction == at::Reduction::Mean ? mean(loss, all_axes(loss.rank())) : sum(loss);
}

// The targets of a classification, whose scores have the classes along `axis`.
struct Targets {
  int64_t axis;
  Value counted, classes, weights;

  Targets(V scores, V target, V class_weights, int64_t ignored) : axis(scores.rank() == 1 ? 0 : 1) {
    require_kind(scores.dtype(), kFloat);
    TORCH_CHECK(target.dtype() == DType::S64 || target.dtype() == DType::U8,
                "expected target dtype to be Long or Byte, but got ", info(target.dtype()).name);
    const Dims shape = remove_axes(scores.shape(), {axis});
    TORCH_CHECK(target.shape() == shape || scores.rank() == 1,
                "size mismatch (got input: ", to_sizes(scores.shape()),
                ", target: ", to_sizes(target.shape()), ")");
    const Value given = convert(reshape(target, shape), DType::S64);
    counted = given != integer_scalar(ignored, DType::S64);
    classes = checked_index(where(counted, given, 0), scores.size(axis), Negative::Invalid);
    const DType dtype = wide(scores.dtype());
    weights = where(
        counted,
        class_weights ? gather(convert(class_weights, dtype), {0}, {classes}) : constant(1, dtype),
        0);
  }
};

Values nll_loss(V scores, V target, V class_weights, int64_t reduction, int64_t ignored) {
  const Targets targets(scores, target, class_weights, ignored);
  const Values coordinates =
      coordinates_along(scores, targets.axis, unsqueeze(targets.classes, targets.axis));
  const Value chosen =
      reshape(gather(scores, all_axes(scores.rank()), coordinates), targets.classes.shape());
  Value loss = where(targets.counted, -widen(chosen) * targets.weights, 0);
  const Value total_weight = sum(targets.weights);
  if (reduction != at::Reduction::None) loss = sum(loss);
  if (reduction == at::Reduction::Mean) loss = loss / total_weight;
  return {convert(loss, scores.dtype()), convert(total_weight, scores.dtype())};
}

Value nll_loss_backward(V grad, V scores, V target, V class_weights, int64_t reduction,
                        int64_t ignored, V total_weight) {
  const Targets targets(scores, target, class_weights, ignored);
  Value slope = -widen(grad) * targets.weights;
  if (reduction == at::Reduction::Mean) slope = slope / widen(total_weight);
  const auto per_class = [&](V x) {
    return unreduce(reshape(x, targets.classes.shape()), scores, {targets.axis});
  };
  const Value is_target =
      iota(scores.shape(), targets.axis, targets.classes.dtype()) == per_class(targets.classes);
  return convert(where(is_target, per_class(where(targets.counted, slope, 0)), 0), scores.dtype());
}

Value mse_loss(const Tensor& input, const Tensor& target, int64_t reduction) {
  const DType dtype = to_dtype(c10::promoteTypes(input.scalar_type(), target.scalar_type()));
  require_kind(dtype, kFloat);
  const Value error = read(input, wide(dtype)) - read(target, wide(dtype));
  return convert(reduce_loss(error * error, reduction), dtype);
}

Value mse_loss_backward(V grad, V input, V target, int64_t reduction) {
  const Value x = widen(input);
  const Value slope = 2 * (x - convert(target, x.dtype())) * convert(grad, x.dtype());
  return convert(reduction == at::Reduction::Mean ? slope / count(x, all_axes(x.rank())) : slope,
                 input.dtype());
}

const OpFamily kLoss([] {
  structured<structured_nll_loss_forward>("nll_loss_forward", nll_loss);
  structured<structured_nll_loss_backward>("nll_loss_backward", nll_loss_backward);
  lower("nll_loss2d_forward", nll_loss);
  lower("nll_loss2d_backward", nll_loss_backward);
  lower("mse_loss", mse_loss);
  lower("mse_loss_backward", mse_loss_backward);
});

}  // namespace
}  // namespace tpu::ops
