// A recurrent layer as one loop for each direction. A turn holds only what depends on the turn
// before: the products with the input, and those for the gradients of weights, take all steps at
// once. Loops compute in the wide dtype, and only the operands of products are narrow.
#include "ir/build/math.h"
#include "torch/ops/recurrent.h"
#include "torch/tensor/convert.h"

namespace tpu::ops {
namespace {

using namespace ir;
using V = const Value&;

Value times(V a, V b, DType dtype) {
  return matmul(convert(a, dtype), convert(b, dtype), device::matmul_precision());
}

Values place_of(V step) { return {step, constant(0, step.dtype()), constant(0, step.dtype())}; }

Value at_step(V steps, V step) {
  return squeeze(dynamic_slice(steps, place_of(step), {1, steps.size(1), steps.size(2)}), 0);
}

Value with_step(V steps, V step, V x) {
  return dynamic_update(steps, unsqueeze(x, 0), place_of(step));
}

// Products take a sequence as [rows, features], and loops as [steps, batch, features]. A packed
// sequence has no rows for the places after each of its members has ended. Those hold anything.
class Sequence {
 public:
  Sequence(V input, int64_t batch, V batch_sizes)
      : length_(batch_sizes ? batch_sizes.size(0) : input.size(0)), batch_(batch) {
    if (!batch_sizes) return;
    const Dims places{length_, batch}, rows{input.size(0)};
    const Value starts = scan(Op::Add, batch_sizes, 0) - batch_sizes;
    const Value ones = broadcast_to(constant(1, DType::S32), {length_});
    const Value is_start = scatter(Op::Add, zeros(rows, DType::S32), {0}, {starts}, ones);
    batch_sizes_ = batch_sizes;
    row_ = broadcast(starts, places, {0}) + iota(places, 1, DType::S32);
    step_ = scan(Op::Add, is_start, 0) - 1;
    member_ = iota(rows, 0, DType::S32) - gather(starts, {0}, {step_});
  }

  Value to_steps(V rows) const {
    return row_ ? gather(rows, {0}, {row_}) : reshape(rows, {length_, batch_, rows.size(1)});
  }
  Value to_rows(V steps) const {
    return row_ ? gather(steps, {0, 1}, {step_, member_})
                : reshape(steps, {length_ * batch_, steps.size(2)});
  }
  // From and to the form that the input has.
  Value given_to_rows(V x) const { return row_ ? x : to_rows(x); }
  Value given_to_steps(V x) const { return row_ ? to_steps(x) : x; }
  Value rows_to_given(V rows) const { return row_ ? rows : to_steps(rows); }
  Value steps_to_given(V steps) const { return row_ ? to_rows(steps) : steps; }

  // Runs over the steps. `body` gives the next state, and then a [batch, width] for each of
  // `widths`. The result is the last state, and then each of those for all steps.
  Values loop(bool reversed, const Values& initial, const Dims& widths,
              const std::function<Values(V, const Values&)>& body) const {
    const Value length = integer_scalar(length_, DType::S32), last = length - 1;
    const int64_t count = initial.size();
    Values all = initial;
    for (const int64_t width : widths)
      all.push_back(zeros({length_, batch_, width}, initial[0].dtype()));
    return for_loop(length, all, [&](V turn, const Values& now) {
      const Value step = reversed ? last - turn : turn;
      Values next = body(step, now.slice(0, count));
      for (int64_t i = 0; i < next.size(); ++i)
        next[i] = i < count ? if_running(step, next[i], now[i]) : with_step(now[i], step, next[i]);
      return next;
    });
  }

 private:
  Value if_running(V step, V next, V now) const {
    if (!batch_sizes_) return next;
    const Value running = reshape(dynamic_slice(batch_sizes_, {step}, {1}), {});
    return where(iota(now.shape(), 0, DType::S32) < running, next, now);
  }

  int64_t length_, batch_;
  // If packed: the row of each place, and the place of each row.
  Value batch_sizes_, row_, step_, member_;
};

// One direction of a layer. Its tape holds, side by side for each step, the hidden state before it
// and then: for an LSTM the gates and the cell before and after, for a GRU what its cell saves, and
// otherwise the hidden state after.
class Direction {
 public:
  Direction(const RecurrentLayer& layer, const Values& operands, const Sequence& sequence,
            int64_t index)
      : layer_(layer),
        sequence_(sequence),
        index_(index),
        dtype_(operands[0].dtype()),
        input_(sequence.given_to_rows(operands[0])),
        initial_(own_states(operands)) {
    const int64_t first = 1 + layer.state_count() + index * layer.weight_count();
    input_weight_ = operands[first];
    hidden_weight_ = operands[first + 1];
    if (layer.has_biases) {
      input_bias_ = widen(operands[first + 2]);
      hidden_bias_ = widen(operands[first + 3]);
    }
    if (layer.projects) projection_ = operands[first + layer.weight_count() - 1];
    gates_ = hidden_weight_.size(0);
    size_ = gates_ / layer.gate_count();
    width_ = hidden_weight_.size(1);
  }

  // The output, the final states, and the tape if it `saves`.
  Values forward(bool saves) const {
    const Value product = times(input_, swap_last_axes(input_weight_), dtype_);
    const Value from_input = sequence_.to_steps(input_bias_ ? product + input_bias_ : product);
    const int64_t count = layer_.state_count();
    Dims widths{width_};
    if (saves) widths.push_back(width_ + saved_width());
    const Values done =
        sequence_.loop(index_ == 1, initial_, widths, [&](V step, const Values& state) {
          auto [next, saved] = advance(at_step(from_input, step), state);
          next.push_back(Value(next[0]));
          saved.insert(0, state[0]);
          if (saves) next.push_back(concat(saved, 1));
          return next;
        });
    Values results{sequence_.steps_to_given(done[count])};
    for (const Value& state : done.slice(0, count)) results.push_back(unsqueeze(state, 0));
    if (saves) results.push_back(done.back());
    return results;
  }

  // The gradients of the input, the initial states and the weights.
  Values backward(V narrow_tape, const Values& grads) const {
    const Value tape = widen(narrow_tape);
    const Value own = narrow(grads[0], grads[0].rank() - 1, index_ * width_, width_);
    const Value output_grad = sequence_.given_to_steps(widen(own));
    const int64_t count = layer_.state_count();
    Dims widths{gates_};
    if (layer_.cell == Cell::Gru) widths.push_back(gates_);
    if (projection_) widths.push_back(width_);
    const Values done =
        sequence_.loop(index_ == 0, own_states(grads), widths, [&](V step, Values state) {
          state[0] = state[0] + at_step(output_grad, step);
          return retreat(at_step(tape, step), state);
        });

    const Value of_input = sequence_.to_rows(done[count]);
    const Value of_hidden = layer_.cell == Cell::Gru ? sequence_.to_rows(done.back()) : of_input;
    const auto taped = [&](int64_t start, int64_t size) {
      return sequence_.to_rows(narrow(tape, 2, start, size));
    };
    Values results{sequence_.rows_to_given(times(of_input, input_weight_, dtype_))};
    for (const Value& state : done.slice(0, count)) results.push_back(unsqueeze(state, 0));
    results.push_back(times(swap_last_axes(of_input), input_, dtype_));
    results.push_back(times(swap_last_axes(of_hidden), taped(0, width_), dtype_));
    if (input_bias_) results.append(Values{sum(of_input, {0}), sum(of_hidden, {0})});
    if (projection_) {
      const Value unprojected =
          taped(width_ + 3 * size_, size_) * tanh(taped(width_ + 5 * size_, size_));
      results.push_back(times(swap_last_axes(sequence_.to_rows(done.back())), unprojected, dtype_));
    }
    return results;
  }

 private:
  // Its share of the states, or of their gradients, which follow the sequence in `values`.
  Values own_states(const Values& values) const {
    Values states;
    for (const Value& both : values.slice(1, 1 + layer_.state_count()))
      states.push_back(widen(squeeze(narrow(both, 0, index_, 1), 0)));
    return states;
  }

  int64_t saved_width() const {
    return size_ * (layer_.cell == Cell::Lstm ? 6 : layer_.cell == Cell::Gru ? 5 : 1);
  }

  // The next state, and what to save.
  std::pair<Values, Values> advance(V from_input, const Values& state) const {
    const Value from_hidden = times(state[0], swap_last_axes(hidden_weight_), dtype_);
    if (layer_.cell == Cell::Lstm) {
      const Values next = lstm_cell(from_input, from_hidden, state[1], {}, hidden_bias_);
      const Value hidden =
          projection_ ? times(next[0], swap_last_axes(projection_), dtype_) : next[0];
      return {Values{hidden, next[1]}, Values{next[2], state[1], next[1]}};
    }
    if (layer_.cell == Cell::Gru) {
      const Values next = gru_cell(from_input, from_hidden, state[0], {}, hidden_bias_);
      return {Values{next[0]}, Values{next[1]}};
    }
    const Value total = from_input + (hidden_bias_ ? from_hidden + hidden_bias_ : from_hidden);
    const Value hidden = layer_.cell == Cell::Tanh ? tanh(total) : maximum(total, 0);
    return {Values{hidden}, Values{hidden}};
  }

  // From the gradients of the state after a step: those of the state before it, of the product with
  // the input, and of a GRU's product with the hidden state or of the result of a projection.
  Values retreat(V tape, const Values& grads) const {
    const auto saved = [&](int64_t first, int64_t count) {
      return narrow(tape, 1, width_ + first * size_, count * size_);
    };
    if (layer_.cell == Cell::Lstm) {
      const Value of_hidden = projection_ ? times(grads[0], projection_, dtype_) : grads[0];
      const Values of =
          lstm_cell_backward(of_hidden, grads[1], saved(4, 1), saved(5, 1), saved(0, 4), false);
      Values results{times(of[0], hidden_weight_, dtype_), of[1], of[0]};
      if (projection_) results.push_back(grads[0]);
      return results;
    }
    if (layer_.cell == Cell::Gru) {
      const Values of = gru_cell_backward(grads[0], saved(0, 5), false);
      return {times(of[1], hidden_weight_, dtype_) + of[2], of[0], of[1]};
    }
    const Value hidden = saved(0, 1);
    const Value of_total = layer_.cell == Cell::Tanh ? grads[0] * (1 - hidden * hidden)
                                                     : where(hidden <= 0, 0, grads[0]);
    return {times(of_total, hidden_weight_, dtype_), of_total};
  }

  const RecurrentLayer& layer_;
  const Sequence& sequence_;
  int64_t index_;
  DType dtype_;
  Value input_;
  Values initial_;
  Value input_weight_, hidden_weight_, input_bias_, hidden_bias_, projection_;
  // The widths of all gates, of one, and of the hidden state.
  int64_t gates_, size_, width_;
};

// Joins the states that follow the sequence in each direction's results, and appends the rest.
Values joined(Values first, const Values& second, int64_t state_count) {
  for (int64_t i = 1; i <= state_count; ++i) first[i] = concat({first[i], second[i]}, 0);
  first.append(second.slice(1 + state_count, second.size()));
  return first;
}

Values in_dtype(Values values, DType dtype) {
  for (Value& value : values) value = convert(value, dtype);
  return values;
}

}  // namespace

Values RecurrentLayer::forward(const Values& operands, V batch_sizes, bool saves) const {
  const Sequence sequence(operands[0], operands[1].size(1), batch_sizes);
  Values results = Direction(*this, operands, sequence, 0).forward(saves);
  if (bidirectional) {
    const Values other = Direction(*this, operands, sequence, 1).forward(saves);
    results[0] = concat({results[0], other[0]}, other[0].rank() - 1);
    results = joined(std::move(results), other, state_count());
  }
  return in_dtype(std::move(results), operands[0].dtype());
}

Values RecurrentLayer::backward(const Values& operands, V batch_sizes, const Values& tapes,
                                const Values& grads) const {
  const Sequence sequence(operands[0], operands[1].size(1), batch_sizes);
  Values results = Direction(*this, operands, sequence, 0).backward(tapes[0], grads);
  if (bidirectional) {
    const Values other = Direction(*this, operands, sequence, 1).backward(tapes[1], grads);
    results[0] = results[0] + other[0];
    results = joined(std::move(results), other, state_count());
  }
  return in_dtype(std::move(results), operands[0].dtype());
}

}  // namespace tpu::ops
