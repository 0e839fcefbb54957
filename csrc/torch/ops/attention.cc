// Scaled dot-product attention.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include <cmath>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

// What the attention node does not cover, PyTorch composes from other ops.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool causal,
                         std::optional<double> /*scale*/, bool grouped) {
  // The fused op has no rules for torch.func.
  const auto is_transformed = [](const Tensor& x) {
    return x.key_set().has_any(c10::DispatchKeySet(
        {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper}));
  };
  const auto is_plain = [&](const Tensor& x) {
    return !x.is_nested() && !is_transformed(x) && x.dim() == 4 && x.sym_numel() != 0 &&
           x.sym_size(0) == query.sym_size(0) && x.is_floating_point();
  };
  const bool masked = mask && mask->defined();
  const bool fused =
      at::globalContext().userEnabledOverrideableSDP() && dropout == 0 && is_plain(query) &&
      is_plain(key) && is_plain(value) && key.sym_size(1) == value.sym_size(1) &&
      (grouped || query.sym_size(1) == key.sym_size(1)) &&
      !(masked && (causal || mask->dim() > 4 || mask->requires_grad() || is_transformed(*mask)));
  return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

Attention attention_of(V query, V key, V value, Value bias, bool causal,
                       std::optional<double> scale) {
  while (bias && bias.rank() < 4) bias = unsqueeze(bias, 0);
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  return {.query = query,
          .key = key,
          .value = value,
          .scale = scalar(factor, wide(query.dtype())),
          .bias = std::move(bias),
          .ahead = causal ? 0 : Attention::kUnlimited,
          .precision = matmul_precision()};
}

Call::Returns attend(Call& call, V query, V key, V value, V bias, double dropout, bool causal,
                     bool /*return_debug_mask*/, std::optional<double> scale) {
  TORCH_CHECK_NOT_IMPLEMENTED(dropout == 0, "fused attention on device \"tpu\" has no dropout");
  const Values results = attention_of(query, key, value, bias, causal, scale).build();
  const Tensor unused = to_tensor(zeros({0}, DType::S64), call.device());
  return {to_tensor(results[0], call.device()),
          to_tensor(results[1], call.device()),
          unused,
          unused,
          query.size(2),
          key.size(2),
          unused,
          unused,
          Tensor()};
}

Values attend_backward(Call& call, V grad, V query, V key, V value, V bias,
                       std::array<bool, 4> wanted, V output, V log_sum_exp) {
  constexpr size_t kCausal = 13, kScale = 16;
  Attention attention = attention_of(query, key, value, bias, call.argument(kCausal).toBool(),
                                     call.argument(kScale).toOptional<double>());
  attention.output = output;
  attention.log_sum_exp = log_sum_exp;
  attention.output_grad = grad;
  TORCH_CHECK_NOT_IMPLEMENTED(!wanted[3],
                              "fused attention on device \"tpu\" gives no gradient for its mask");
  Values gradients = attention.build();
  gradients.push_back(Value());
  return gradients;
}

const OpFamily kAttention([] {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  lower("_fused_sdp_choice", [](const Tensor& query, const Tensor& key, const Tensor& value,
                                const std::optional<Tensor>& mask, double dropout, bool causal,
                                std::optional<double> scale, bool grouped) {
    return Call::Returns{
        choose_attention(query, key, value, mask, dropout, causal, scale, grouped)};
  });
  lower("_scaled_dot_product_fused_attention_overrideable", attend);
  lower("_scaled_dot_product_fused_attention_overrideable_backward", attend_backward);
});

}  // namespace
}  // namespace tpu::ops
