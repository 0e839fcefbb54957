// Losses and their derivatives.
#include <ATen/core/Reduction.h>
#include <ATen/ops/nll_loss_backward_meta.h>
#include <ATen/ops/nll_loss_forward_meta.h>

#include "torch/ops/common.h"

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
    TORCH_CHECK(
        !class_weights || class_weights.numel() == scores.size(axis),
        "weight tensor should be defined either for all ", scores.size(axis),
        " classes or no classes but got weight tensor of shape: ", to_sizes(class_weights.shape()));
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

// For losses that are a function of the error of each element.
template <class Loss>
Value of_errors(const Tensor& input, const Tensor& target, int64_t reduction, const Loss& loss) {
  const DType dtype = to_dtype(c10::promoteTypes(input.scalar_type(), target.scalar_type()));
  require_kind(dtype, kFloat);
  return convert(reduce_loss(loss(read(input, wide(dtype)) - read(target, wide(dtype))), reduction),
                 dtype);
}

Value error_of(V input, V target) { return widen(input) - convert(target, wide(input.dtype())); }

// The chain rule through reduce_loss. `terms` is how many losses a mean is taken over.
Value chain(V grad, V slope, int64_t reduction, int64_t terms, DType dtype) {
  const Value result = slope * convert(grad, slope.dtype());
  return convert(reduction == at::Reduction::Mean ? result / size_like(result, terms) : result,
                 dtype);
}

Value huber(V error, double delta) {
  const Value size = abs(error), d = like(error, delta);
  return where(size < d, 0.5 * size * size, d * (size - 0.5 * d));
}

Value binary_cross_entropy(V input, V target, V weight, int64_t reduction) {
  constexpr double kLeastLog = -100;
  TORCH_CHECK(input.dtype() == target.dtype(), "Found dtype ", info(target.dtype()).name,
              " but expected ", info(input.dtype()).name);
  const Value x = checked_probabilities(input),
              y = reshape(checked_probabilities(target), x.shape());
  const Value loss = (y - 1) * maximum(log1p(-x), kLeastLog) - y * maximum(log(x), kLeastLog);
  return convert(reduce_loss(weight ? loss * convert(weight, x.dtype()) : loss, reduction),
                 input.dtype());
}

Value binary_cross_entropy_backward(V grad, V input, V target, V weight, int64_t reduction) {
  const Value x = widen(input),
              slope = error_of(x, reshape(target, x.shape())) / maximum((1 - x) * x, 1e-12);
  return chain(grad, weight ? slope * convert(weight, x.dtype()) : slope, reduction, x.numel(),
               input.dtype());
}

// The margin losses take [batch, classes], or one row of that.
Value score_rows(V input) {
  TORCH_CHECK(input.rank() <= 2 && at_least_1d(input).size(-1) > 0,
              "Expected non-empty vector or matrix with optional 0-dim batch size, but got: ",
              to_sizes(input.shape()));
  return input.rank() == 2 ? floating(input) : reshape(floating(input), {1, input.numel()});
}

// By how much each wrong class comes within the margin of the right one.
struct Shortfall {
  Value is_target, gap, scale;
  bool squared;

  Shortfall(V input, V target, const Scalar& p, const Scalar& margin, V weights)
      : squared(p.toInt() == 2) {
    const Value x = score_rows(input);
    TORCH_CHECK(squared || p.toInt() == 1, "only p == 1 and p == 2 supported");
    TORCH_CHECK(target.dtype() == DType::S64 && target.rank() <= 1 && target.numel() == x.size(0),
                "inconsistent target, expected ", x.size(0), " of dtype Long but got ",
                info(target.dtype()).name, to_sizes(target.shape()));
    TORCH_CHECK(!weights || (weights.rank() <= 1 && weights.numel() == x.size(1)),
                "inconsistent weight size, expected ", x.size(1), " but got ",
                to_sizes(weights.shape()));
    const Value right =
        checked_index(reshape(target, {x.size(0), 1}), x.size(1), Negative::Invalid);
    is_target = positions(x, 1) == right;
    gap = where(is_target, 0, maximum(like(x, margin) - take_along(x, 1, right) + x, 0));
    scale = (weights ? gather(flatten(widen(weights)), {0}, {right}) : constant(1, x.dtype())) /
            count(x, {1});
  }
};

Value multi_margin_loss(V input, V target, const Scalar& p, const Scalar& margin, V weights,
                        int64_t reduction) {
  const Shortfall s(input, target, p, margin, weights);
  const Value loss = sum((s.squared ? s.gap * s.gap : s.gap) * s.scale, {1});
  return convert(reduce_loss(reshape(loss, target.shape()), reduction), input.dtype());
}

Value multi_margin_loss_backward(V grad, V input, V target, const Scalar& p, const Scalar& margin,
                                 V weights, int64_t reduction) {
  const Shortfall s(input, target, p, margin, weights);
  const Value slope = (s.squared ? 2 * s.gap : sign(s.gap)) * s.scale;
  const Value all = where(s.is_target, -unsqueeze(sum(slope, {1}), 1), slope);
  return reshape(
      chain(reshape(grad, {grad.numel(), 1}), all, reduction, all.size(0), input.dtype()),
      input.shape());
}

// The same for each of several right classes, which a row lists up to its first -1.
struct Shortfalls {
  Value right, is_target, gap;  // `gap` is [batch, listed class, wrong class].

  Shortfalls(V input, V target) {
    const Value x = score_rows(input);
    TORCH_CHECK(target.dtype() == DType::S64 && target.numel() == x.numel() &&
                    (target.rank() == 2) == (input.rank() == 2),
                "inconsistent target size: ", to_sizes(target.shape()),
                " for input of size: ", to_sizes(input.shape()));
    const Value listed =
        checked_index(reshape(target, x.shape()) + 1, x.size(1) + 1, Negative::Invalid) - 1;
    right = where(scan(Op::Min, listed, 1) >= 0, listed, -1);
    is_target = scatter(Op::Select, zeros(x.shape(), DType::Bool), {0, 1},
                        coordinates_along(x, 1, right), constant(1, DType::Bool));
    const Value margins = 1 - unsqueeze(take_along(x, 1, right), 2) + unsqueeze(x, 1);
    gap = where(unsqueeze(right >= 0, 2) & unsqueeze(~is_target, 1), maximum(margins, 0), 0);
  }
};

Values multilabel_margin_loss(V input, V target, int64_t reduction) {
  const Shortfalls s(input, target);
  const Value loss = sum(s.gap, {1, 2}) / count(s.gap, {2});
  return {
      convert(reduce_loss(input.rank() == 2 ? loss : reshape(loss, {}), reduction), input.dtype()),
      convert(reshape(s.is_target, target.shape()), input.dtype())};
}

Value multilabel_margin_loss_backward(V grad, V input, V target, int64_t reduction) {
  const Shortfalls s(input, target);
  const Value active = sign(s.gap) / count(s.gap, {2}), wrong = sum(active, {1});
  const Value slope =
      scatter(Op::Add, wrong, {0, 1}, coordinates_along(wrong, 1, s.right), -sum(active, {2}));
  return reshape(
      chain(reshape(grad, {grad.numel(), 1}), slope, reduction, slope.size(0), input.dtype()),
      input.shape());
}

const OpFamily kLoss([] {
  structured<structured_nll_loss_forward>("nll_loss_forward", nll_loss);
  structured<structured_nll_loss_backward>("nll_loss_backward", nll_loss_backward);
  lower("nll_loss2d_forward", nll_loss);
  lower("nll_loss2d_backward", nll_loss_backward);
  lower("binary_cross_entropy", binary_cross_entropy);
  lower("binary_cross_entropy_backward", binary_cross_entropy_backward);
  lower("multi_margin_loss", multi_margin_loss);
  lower("multi_margin_loss_backward", multi_margin_loss_backward);
  lower("multilabel_margin_loss_forward", multilabel_margin_loss);
  lower("multilabel_margin_loss_backward", multilabel_margin_loss_backward);

  lower("mse_loss", [](const Tensor& input, const Tensor& target, int64_t reduction) {
    return of_errors(input, target, reduction, [](V error) { return error * error; });
  });
  lower("mse_loss_backward", [](V grad, V input, V target, int64_t reduction) {
    return chain(grad, 2 * error_of(input, target), reduction, input.numel(), input.dtype());
  });
  lower("huber_loss",
        [](const Tensor& input, const Tensor& target, int64_t reduction, double delta) {
          TORCH_CHECK(delta > 0, "huber_loss does not support non-positive values for delta.");
          return of_errors(input, target, reduction, [&](V error) { return huber(error, delta); });
        });
  lower("huber_loss_backward", [](V grad, V input, V target, int64_t reduction, double delta) {
    const Value error = error_of(input, target), d = like(error, delta);
    return chain(grad, clamp(error, -d, d), reduction, input.numel(), input.dtype());
  });
  lower("smooth_l1_loss",
        [](const Tensor& input, const Tensor& target, int64_t reduction, double beta) {
          TORCH_CHECK(beta >= 0, "smooth_l1_loss does not support negative values for beta.");
          return of_errors(input, target, reduction, [&](V error) {
            return beta == 0 ? abs(error) : huber(error, beta) / like(error, beta);
          });
        });
  lower("smooth_l1_loss_backward", [](V grad, V input, V target, int64_t reduction, double beta) {
    const Value error = error_of(input, target);
    return chain(grad, beta == 0 ? sign(error) : clamp(error / like(error, beta), -1, 1), reduction,
                 input.numel(), input.dtype());
  });
});

}  // namespace
}  // namespace tpu::ops
