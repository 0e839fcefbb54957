// The ops to which torch.nn's attention layers hand a whole layer in inference. Here they are
// composed of ordinary ops, which end up in one program anyway.
#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

struct Projections {
  Tensor input_weight, input_bias, output_weight, output_bias;
};

Projections projections_at(const Call& call, size_t first) {
  const auto at = [&](size_t i) { return call.argument(first + i).toTensor(); };
  return {at(0), at(1), at(2), at(3)};
}

// A mask is true where attention is forbidden. Type 1 has a row for each sequence.
std::pair<Tensor, Tensor> attend(const std::array<Tensor, 3>& inputs, int64_t heads,
                                 const Projections& p, std::optional<Tensor> mask,
                                 std::optional<int64_t> mask_type, bool want_weights) {
  const auto weights = p.input_weight.chunk(3), biases = p.input_bias.chunk(3);
  const auto project = [&](int i) {
    return at::linear(inputs[i], weights.at(i), biases.at(i))
        .unflatten(-1, {heads, -1})
        .transpose(1, 2);
  };
  const Tensor query = project(0), key = project(1), value = project(2);
  if (mask)
    mask = (mask_type == 1 && mask->dim() == 2 ? mask->unsqueeze(1).unsqueeze(1) : *mask).eq(0);
  Tensor mixed, attention;
  if (want_weights) {
    const Tensor scores = query.matmul(key.mT()) / std::sqrt(static_cast<double>(query.size(-1)));
    attention = (mask ? scores.where(*mask, -INFINITY) : scores).softmax(-1);
    mixed = attention.matmul(value);
  } else {
    mixed = at::scaled_dot_product_attention(query, key, value, mask);
  }
  return {at::linear(mixed.transpose(1, 2).flatten(2), p.output_weight, p.output_bias), attention};
}

Call::Returns multi_head_attention(Call& call, const Tensor& query, const Tensor& key,
                                   const Tensor& value, int64_t /*features*/, int64_t heads) {
  constexpr size_t kProjections = 5, kMask = 9, kWantWeights = 10, kAverage = 11, kMaskType = 12;
  const auto [output, weights] =
      attend({query, key, value}, heads, projections_at(call, kProjections),
             call.argument(kMask).toOptional<Tensor>(),
             call.argument(kMaskType).toOptional<int64_t>(), call.argument(kWantWeights).toBool());
  return {output,
          weights.defined() && call.argument(kAverage).toBool() ? weights.mean(1) : weights};
}

Tensor encoder_layer(Call& call, const Tensor& source, int64_t features, int64_t heads) {
  constexpr size_t kProjections = 3, kGelu = 7, kNormFirst = 8, kEps = 9, kNorms = 10,
                   kFeedForward = 14, kMask = 18, kMaskType = 19;
  const Projections norms = projections_at(call, kNorms),
                    dense = projections_at(call, kFeedForward);
  const auto residual = [&](const Tensor& x, const Tensor& weight, const Tensor& bias,
                            const auto& block) {
    const auto norm = [&](const Tensor& y) {
      return at::layer_norm(y, {features}, weight, bias, call.argument(kEps).toDouble());
    };
    return call.argument(kNormFirst).toBool() ? x + block(norm(x)) : norm(x + block(x));
  };
  const Tensor attended =
      residual(source, norms.input_weight, norms.input_bias, [&](const Tensor& x) {
        return attend({x, x, x}, heads, projections_at(call, kProjections),
                      call.argument(kMask).toOptional<Tensor>(),
                      call.argument(kMaskType).toOptional<int64_t>(), false)
            .first;
      });
  return residual(attended, norms.output_weight, norms.output_bias, [&](const Tensor& x) {
    const Tensor hidden = at::linear(x, dense.input_weight, dense.input_bias);
    return at::linear(call.argument(kGelu).toBool() ? at::gelu(hidden) : hidden.relu(),
                      dense.output_weight, dense.output_bias);
  });
}

const OpFamily kTransformer([] {
  lower("_native_multi_head_attention", multi_head_attention);
  lower("_transformer_encoder_layer_fwd", encoder_layer);
  // TransformerEncoder asks this to learn whether it may switch to nested tensors. We have none.
  lower("_nested_tensor_from_mask_left_aligned", [] { return Call::Returns{false}; });
});

}  // namespace
}  // namespace tpu::ops
