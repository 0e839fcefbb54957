// The gates of recurrent cells. Whoever calls these for a time step has done the products.
#include "torch/ops/recurrent.h"

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

Values gates_of(V all, V bias, int64_t count) {
  TORCH_CHECK(all.rank() == 2 && all.size(1) % count == 0, current_origin(), " expected ", count,
              " gates side by side, but got sizes ", to_sizes(all.shape()));
  const Value sums = bias ? floating(all) + widen(bias) : floating(all);
  const int64_t size = all.size(1) / count;
  Values gates;
  for (int64_t i = 0; i < count; ++i) gates.push_back(narrow(sums, 1, i * size, size));
  return gates;
}

Values in_dtype_of(V model, Values values) {
  for (Value& value : values) value = value ? convert(value, model.dtype()) : value;
  return values;
}

}  // namespace

Values lstm_cell(V from_input, V from_hidden, V cell, V input_bias, V hidden_bias) {
  const Values x = gates_of(from_input, input_bias, 4), h = gates_of(from_hidden, hidden_bias, 4);
  const Value input = sigmoid(x[0] + h[0]), forget = sigmoid(x[1] + h[1]);
  const Value candidate = tanh(x[2] + h[2]), output = sigmoid(x[3] + h[3]);
  const Value next = forget * widen(cell) + input * candidate;
  return in_dtype_of(cell,
                     {output * tanh(next), next, concat({input, forget, candidate, output}, 1)});
}

Values lstm_cell_backward(V hidden_grad, V cell_grad, V cell, V next, V saved, bool has_bias) {
  if (!hidden_grad && !cell_grad) return Values(3, Value());
  const Values gates = gates_of(saved, {}, 4);
  const Value input = gates[0], forget = gates[1], candidate = gates[2], output = gates[3];
  const Value zero = constant(0, input.dtype()), squashed = tanh(widen(next));
  const Value dh = hidden_grad ? widen(hidden_grad) : zero;
  const Value dc = dh * output * (1 - squashed * squashed) + (cell_grad ? widen(cell_grad) : zero);
  const Value grad =
      concat({dc * candidate * input * (1 - input), dc * widen(cell) * forget * (1 - forget),
              dc * input * (1 - candidate * candidate), dh * squashed * output * (1 - output)},
             1);
  return in_dtype_of(cell, {grad, dc * forget, has_bias ? sum(grad, {0}) : Value()});
}

Values gru_cell(V from_input, V from_hidden, V hidden, V input_bias, V hidden_bias) {
  const Values x = gates_of(from_input, input_bias, 3), h = gates_of(from_hidden, hidden_bias, 3);
  const Value reset = sigmoid(x[0] + h[0]), keep = sigmoid(x[1] + h[1]),
              candidate = tanh(x[2] + reset * h[2]);
  return in_dtype_of(hidden, {candidate + keep * (widen(hidden) - candidate),
                              concat({reset, keep, candidate, widen(hidden), h[2]}, 1)});
}

Values gru_cell_backward(V output_grad, V saved, bool has_bias) {
  const Values parts = gates_of(saved, {}, 5);
  const Value reset = parts[0], keep = parts[1], candidate = parts[2], grad = widen(output_grad);
  const Value of_keep = grad * (parts[3] - candidate) * keep * (1 - keep);
  const Value of_candidate = grad * (1 - keep) * (1 - candidate * candidate);
  const Value of_reset = of_candidate * parts[4] * reset * (1 - reset);
  const Value x = concat({of_reset, of_keep, of_candidate}, 1),
              h = concat({of_reset, of_keep, of_candidate * reset}, 1);
  return in_dtype_of(saved, {x, h, grad * keep, has_bias ? sum(x, {0}) : Value(),
                             has_bias ? sum(h, {0}) : Value()});
}

namespace {

const OpFamily kRecurrent([] {
  lower("_thnn_fused_lstm_cell", lstm_cell);
  lower("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward);
  lower("_thnn_fused_gru_cell", gru_cell);
  lower("_thnn_fused_gru_cell_backward", gru_cell_backward);
});

}  // namespace
}  // namespace tpu::ops
