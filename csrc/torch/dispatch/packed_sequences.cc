// PyTorch packs and pads sequences with a copy for each length, so each batch would be a new
// program. Here it does so to positions on the host, which also gives its errors, and the device
// gathers by them.
#include <ATen/ops/_pack_padded_sequence_backward.h>
#include <ATen/ops/_pack_padded_sequence_native.h>
#include <ATen/ops/_pad_packed_sequence.h>
#include <ATen/ops/arange.h>
#include <torch/library.h>

#include "torch/dispatch/composition.h"
#include "torch/dispatch/registration.h"

namespace tpu::device {
namespace {

using at::Tensor;

Tensor numbers(int64_t first, int64_t count) {
  return at::arange(first, first + count, c10::kLong);
}

std::tuple<Tensor, Tensor> pack(const Tensor& input, const Tensor& lengths, bool batch_first) {
  if (!is_plain(input) || input.dim() < 2 || input.numel() == 0)
    return at::native::_pack_padded_sequence(input, lengths, batch_first);
  const Tensor steps = batch_first ? input.transpose(0, 1) : input;
  const int64_t length = steps.size(0), batch = steps.size(1);
  const auto [places, batch_sizes] = at::native::_pack_padded_sequence(
      numbers(0, length * batch).view({length, batch}), lengths, /*batch_first=*/false);
  return {steps.index({places.div(batch, "floor").to(input.device()),
                       places.remainder(batch).to(input.device())}),
          batch_sizes};
}

bool is_plain_sequence(const Tensor& rows, const Tensor& batch_sizes) {
  return is_plain(rows) && rows.dim() > 0 && rows.numel() > 0 && batch_sizes.is_cpu();
}

// `sources` count the rows from 1, and are 0 in the padding.
Tensor spread(const Tensor& rows, const Tensor& sources, const c10::Scalar& fill) {
  const Tensor index = sources.sub(1).to(rows.device());
  Tensor is_padding = index.lt(0);
  while (is_padding.dim() <= rows.dim()) is_padding = is_padding.unsqueeze(-1);
  return rows.index({index}).masked_fill(is_padding, fill);
}

void pack_backward(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 4);
  const Tensor &grad = arguments[0].toTensor(), &batch_sizes = arguments[2].toTensor();
  if (!is_plain_sequence(grad, batch_sizes)) return compose(op, stack);
  const at::DimVector sizes = arguments[1].toDimVector();
  if (sizes.size() < 2 || c10::IntArrayRef(sizes).slice(2) != grad.sizes().slice(1))
    return compose(op, stack);
  const Tensor sources = at::_pack_padded_sequence_backward(
      numbers(1, grad.size(0)), {sizes[0], sizes[1]}, batch_sizes, arguments[3].toBool());
  Tensor result = spread(grad, sources.contiguous(), 0);
  torch::jit::drop(*stack, 4);
  stack->emplace_back(std::move(result));
}

void pad(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 5);
  const Tensor &rows = arguments[0].toTensor(), &batch_sizes = arguments[1].toTensor();
  if (!is_plain_sequence(rows, batch_sizes)) return compose(op, stack);
  const auto [sources, lengths] =
      at::_pad_packed_sequence(numbers(1, rows.size(0)), batch_sizes, /*batch_first=*/false,
                               /*padding_value=*/0, /*total_length=*/arguments[4].toInt());
  const Tensor steps = spread(rows, sources, arguments[3].toScalar());
  const bool batch_first = arguments[2].toBool();
  torch::jit::drop(*stack, 5);
  torch::jit::push(*stack, batch_first ? steps.transpose(0, 1) : steps, lengths);
}

}  // namespace

void register_packed_sequences(torch::Library& aten, torch::Library& autograd) {
  aten.impl("_pack_padded_sequence", pack);
  for (torch::Library* library : {&aten, &autograd}) {
    library->impl("_pack_padded_sequence_backward",
                  torch::CppFunction::makeFromBoxedFunction<pack_backward>());
    library->impl("_pad_packed_sequence", torch::CppFunction::makeFromBoxedFunction<pad>());
  }
}

}  // namespace tpu::device
