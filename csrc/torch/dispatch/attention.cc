// Sends scaled_dot_product_attention to the fused op, in whatever shapes it comes. These kernels
// only call other ops, so tracing and tensor subclasses see through them.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_scaled_dot_product_fused_attention_overrideable.h>
#include <ATen/ops/_scaled_dot_product_fused_attention_overrideable_backward.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>

#include "torch/dispatch/registration.h"

namespace tpu::device {
namespace {

using at::Tensor;
using Mask = std::optional<Tensor>;

// The fused op has no rules for torch.func, and no forward derivative.
bool is_plain(const Tensor& x) {
  const c10::DispatchKeySet transforms(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return x.is_privateuseone() && !x.is_nested() && x.layout() == c10::kStrided &&
         !x.key_set().has_any(transforms) && !x._fw_grad(0).defined() && x.sym_numel() != 0;
}

// A program that asks for one of CUDA's fused kernels gets ours.
bool is_fusion_enabled() {
  const at::Context& context = at::globalContext();
  return context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
         context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP();
}

c10::SymInt heads_of(const Tensor& x) { return x.dim() > 2 ? x.sym_size(-3) : 1; }

c10::SymIntArrayRef batch_of(const Tensor& x) {
  return x.sym_sizes().slice(0, std::max<int64_t>(x.dim() - 3, 0));
}

// PyTorch composes the rest from other ops, and finds the mistakes.
bool can_fuse(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask,
              double dropout, bool grouped) {
  const auto is_operand = [&](const Tensor& x) {
    return is_plain(x) && x.is_floating_point() && x.dtype() == query.dtype() && x.dim() >= 2 &&
           at::is_expandable_to(batch_of(x), batch_of(query)) && x.dim() <= query.dim();
  };
  if (!is_fusion_enabled() || dropout < 0 || dropout > 1 || !is_operand(query) ||
      !is_operand(key) || !is_operand(value))
    return false;
  const c10::SymInt heads = heads_of(key);
  if (heads != heads_of(value) || query.sym_size(-1) != key.sym_size(-1) ||
      key.sym_size(-2) != value.sym_size(-2) ||
      !(heads == heads_of(query) || heads == 1 || (grouped && heads_of(query) % heads == 0)))
    return false;
  if (!mask || !mask->defined()) return true;
  c10::SymDimVector scores(query.sym_sizes().begin(), query.sym_sizes().end());
  scores.back() = key.sym_size(-2);
  return is_plain(*mask) && at::is_expandable_to(mask->sym_sizes(), scores) &&
         (mask->dtype() == c10::kBool || mask->dtype() == c10::kFloat ||
          mask->dtype() == query.dtype());
}

Tensor with_four_dimensions(Tensor x, const Tensor& query, bool may_broadcast) {
  while (x.dim() < std::max<int64_t>(query.dim(), 4)) x = x.unsqueeze(0);
  const bool stays =
      may_broadcast && std::ranges::all_of(batch_of(x), [](const auto& n) { return n == 1; });
  if (query.dim() >= 4 && !stays && batch_of(x) != batch_of(query)) {
    c10::SymDimVector sizes(batch_of(query).begin(), batch_of(query).end());
    sizes.append({-1, -1, -1});
    x = x.expand_symint(sizes);
  }
  return x.dim() > 4 ? x.flatten(0, -4) : x;
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask,
                 double dropout, bool causal, std::optional<double> scale, bool grouped) {
  if (!can_fuse(query, key, value, mask, dropout, grouped)) {
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale,
                                                    grouped);
  }
  const auto operand = [&](const Tensor& x) { return with_four_dimensions(x, query, false); };
  // A mask of booleans stays one, or each layer would save a copy of it in floats.
  const Mask bias = mask && mask->defined() ? with_four_dimensions(*mask, query, true) : Mask();
  Tensor output = std::get<0>(at::_scaled_dot_product_fused_attention_overrideable(
      operand(query), operand(key), operand(value), bias, dropout, causal, false, scale));
  if (query.dim() > 4) return output.unflatten_symint(0, batch_of(query));
  while (output.dim() > query.dim()) output = output.squeeze(0);
  return output;
}

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask,
               double dropout, bool /*causal*/, std::optional<double> /*scale*/, bool grouped) {
  const bool is_direct = can_fuse(query, key, value, mask, dropout, grouped) && query.dim() == 4 &&
                         batch_of(query) == batch_of(key) && batch_of(query) == batch_of(value);
  return static_cast<int64_t>(is_direct ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

// Where the gradients are to be differentiated again, they are composed, and hold all the scores.
std::tuple<Tensor, Tensor, Tensor, Tensor> gradients(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& mask, std::array<bool, 4> wanted, const Tensor& output, const Tensor& log_sum_exp,
    const Tensor& query_starts, const Tensor& key_starts, c10::SymInt rows, c10::SymInt columns,
    double dropout, bool causal, const Tensor& seed, const Tensor& offset,
    std::optional<double> scale) {
  const auto fused = [&](const Tensor& g, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Tensor& bias, const Tensor& out, const Tensor& totals,
                         bool is_causal) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return at::_scaled_dot_product_fused_attention_overrideable_backward_symint(
        g, q, k, v, bias, wanted, out, totals, query_starts, key_starts, rows, columns, dropout,
        is_causal, seed, offset, scale);
  };
  if (!at::GradMode::is_enabled())
    return fused(grad, query, key, value, mask, output, log_sum_exp, causal);

  const int64_t group = query.size(1) / key.size(1);
  const Tensor keys = key.repeat_interleave(group, 1), values = value.repeat_interleave(group, 1);
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  Tensor scores = query.matmul(keys.mT()) * factor;
  if (mask.defined())
    scores = mask.is_floating_point() ? scores + mask
                                      : scores.masked_fill(mask.logical_not(), -INFINITY);
  if (causal)
    scores = scores.masked_fill(scores.new_ones({query.size(2), key.size(2)}, c10::kBool).triu(1),
                                -INFINITY);
  const Tensor weights = at::_safe_softmax(scores, 3).to(query.dtype());
  Tensor kept = weights.new_ones({});
  if (dropout != 0) {
    // With weights of one, and rows of the identity for the gradient, that of the values is the
    // mask.
    const Tensor none =
        query.detach().new_zeros({query.size(0), query.size(1), query.size(2), query.size(2)});
    const Tensor blank = none.new_zeros({query.size(0), query.size(1), key.size(2), query.size(2)});
    kept = std::get<2>(fused(none + none.new_ones({query.size(2)}).diag(), none, blank, blank, {},
                             none, log_sum_exp.new_zeros(log_sum_exp.sizes()), false))
               .mT();
  }
  const Tensor weights_grad = grad.matmul(values.mT()) * kept;
  const Tensor scores_grad = weights * (weights_grad - (weights * weights_grad).sum(3, true));
  const auto per_key_head = [&](const Tensor& x) { return x.unflatten(1, {-1, group}).sum(2); };
  return {scores_grad.matmul(keys) * factor, per_key_head(scores_grad.mT().matmul(query)) * factor,
          per_key_head((weights * kept).mT().matmul(grad)),
          wanted[3] ? at::sum_to(scores_grad, mask.sizes()).to(mask.dtype()) : Tensor()};
}

}  // namespace

void register_attention(torch::Library& aten, torch::Library& autograd) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
  aten.impl("_fused_sdp_choice", choose);
  aten.impl("scaled_dot_product_attention", attention);
  autograd.impl("scaled_dot_product_attention", attention);
  autograd.impl("_scaled_dot_product_fused_attention_overrideable_backward", gradients);
}

}  // namespace tpu::device
