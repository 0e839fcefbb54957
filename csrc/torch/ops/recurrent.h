// Recurrent cells, and layers that run one over a sequence in a loop.
#pragma once

#include "ir/node.h"

namespace tpu::ops {

// One time step, given the products of the input and of the hidden state with their weights.
// Biases are optional. These give the next state, and then what the backward pass needs.
ir::Values lstm_cell(const ir::Value& from_input, const ir::Value& from_hidden,
                     const ir::Value& cell, const ir::Value& input_bias,
                     const ir::Value& hidden_bias);
ir::Values gru_cell(const ir::Value& from_input, const ir::Value& from_hidden,
                    const ir::Value& hidden, const ir::Value& input_bias,
                    const ir::Value& hidden_bias);
// The gradients of either product, of the cell, and of either bias.
ir::Values lstm_cell_backward(const ir::Value& hidden_grad, const ir::Value& cell_grad,
                              const ir::Value& cell, const ir::Value& next, const ir::Value& saved,
                              bool has_bias);
// The gradients of each product, of the hidden state, and of each bias.
ir::Values gru_cell_backward(const ir::Value& output_grad, const ir::Value& saved, bool has_bias);

enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };

// Its operands are the input, the initial states, and the weights of each direction, all as
// PyTorch has them. The input is [steps, batch, features], or the [rows, features] of a packed
// sequence. Only then are there `batch_sizes`, one for each step.
struct RecurrentLayer {
  Cell cell;
  bool has_biases, projects, bidirectional;

  int64_t gate_count() const { return cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1; }
  int64_t state_count() const { return cell == Cell::Lstm ? 2 : 1; }
  int64_t direction_count() const { return bidirectional ? 2 : 1; }
  // Of one direction.
  int64_t weight_count() const { return (has_biases ? 4 : 2) + (projects ? 1 : 0); }

  // Gives the output and the final states; and then, if it `saves`, a tape for each direction.
  ir::Values forward(const ir::Values& operands, const ir::Value& batch_sizes, bool saves) const;
  // From the gradients of the output and the final states, gives that of each operand.
  ir::Values backward(const ir::Values& operands, const ir::Value& batch_sizes,
                      const ir::Values& tapes, const ir::Values& grads) const;
};

}  // namespace tpu::ops
