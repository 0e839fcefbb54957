#include "platform/cpu/attention.h"

#include "ir/build/math.h"
#include "ir/results.h"
#include "lower/attention.h"
#include "platform/cpu/kernel_calls.h"

namespace tpu::platform {
namespace {

using namespace ir;

// Swaps heads and positions.
Dims by_position() { return {0, 2, 1, 3}; }

bool suits_kernels(const Attention& in, bool is_training) {
  // A long bias may be an expression that the tiled expansion never has to store.
  constexpr int64_t kLargestBiasPlane = 1 << 20;
  const bool sees_a_prefix = !in.query_segments && !in.positions &&
                             in.behind == Attention::kUnlimited &&
                             (in.ahead == 0 || in.ahead == Attention::kUnlimited);
  return sees_a_prefix && (in.query.dtype() == DType::F32 || in.query.dtype() == DType::BF16) &&
         in.query.numel() > 0 && in.value.numel() > 0 && !in.has_bias_grad &&
         !(is_training && lower::is_long(in)) &&
         (!in.bias || in.bias.size(2) * in.bias.size(3) <= kLargestBiasPlane) &&
         (!in.dropout.keep || in.dropout.heads.dtype() == DType::U32);
}

// Gives results of these shapes, which the kernel lays one after another.
Values call_attention(const Attention& in, const std::vector<Dims>& shapes) {
  Values operands;
  Dims settings{in.ahead == 0, static_cast<bool>(in.bias), static_cast<bool>(in.dropout.keep),
                shapes.size() == 2};
  // Models split their heads off the last axis and transpose; the kernels read through that.
  for (const Value& x : {in.query, in.key, in.value, in.output, in.output_grad}) {
    if (!x) continue;
    const bool transposed =
        x->op == Op::Transpose && x->as<attr::Transpose>().permutation == by_position();
    operands.push_back(transposed ? x->operands[0] : x);
    settings.push_back(transposed ? 1 : 0);
  }
  operands.append(
      {in.scale, in.key_count ? in.key_count : integer_constant(in.key.size(2), DType::S32)});
  if (in.bias) operands.push_back(convert(in.bias, DType::F32));
  if (const auto& [low, high, keep, factor, heads, rows, columns] = in.dropout; keep)
    operands.append({low, high, heads, rows, columns, keep, factor});
  if (in.output_grad) operands.push_back(convert(in.log_sum_exp, DType::F32));

  int64_t total = 0;
  for (const Dims& shape : shapes) total += product(shape);
  const Value all = call_kernel(in.output_grad ? CpuKernel::AttendBackward : CpuKernel::Attend,
                                DType::F32, {total}, operands, settings);
  Values results;
  for (int64_t end = 0; const Dims& shape : shapes) {
    end += product(shape);
    results.push_back(reshape(narrow(all, 0, end - product(shape), product(shape)), shape));
  }
  return results;
}

// For the positions and features of `x`, and for each head of the query.
Dims shape_by_position(const Attention& in, const Value& x) {
  return {x.size(0), x.size(2), in.query.size(1), x.size(3)};
}

Value forward(const Attention& in, bool gives_statistics) {
  Dims shape = shape_by_position(in, in.query);
  shape.back() = in.value.size(3);
  const Dims rows = in.query.shape().slice(0, 3);
  const Values results =
      call_attention(in, gives_statistics ? std::vector{shape, rows} : std::vector{shape});
  return tuple({transpose(convert(results[0], in.query.dtype()), by_position()),
                gives_statistics ? results[1] : zeros(rows, DType::F32)});
}

Value backward(const Attention& in) {
  const Values inputs{in.query, in.key, in.value};
  Values gradients =
      call_attention(in, {shape_by_position(in, in.query), shape_by_position(in, in.key),
                          shape_by_position(in, in.value)});
  for (int64_t i = 0; i < inputs.size(); ++i) {
    const Value& x = inputs[i];
    const int64_t group = in.query.size(1) / x.size(1);
    if (group > 1)
      gradients[i] =
          sum(reshape(gradients[i], {x.size(0), x.size(2), x.size(1), group, x.size(3)}), {3});
    gradients[i] = transpose(convert(gradients[i], x.dtype()), by_position());
  }
  return tuple(gradients);
}

bool is_log_sum_exp(const Node* node) {
  if (node->op != Op::Result || node->as<attr::Result>().index != 1) return false;
  const auto* several = std::get_if<attr::Attention>(&node->operands[0]->attributes);
  return several != nullptr && !several->is_gradient;
}

}  // namespace

Graph use_attention_kernels(const Graph& graph) {
  const bool needs_statistics = std::ranges::any_of(all_nodes(graph), is_log_sum_exp);
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    if (node.op != Op::Attention) return Value();
    const Attention in = Attention::of(node, operands);
    if (!suits_kernels(in, needs_statistics || in.output_grad)) return Value();
    return in.output_grad ? backward(in) : forward(in, needs_statistics);
  });
}

}  // namespace tpu::platform
