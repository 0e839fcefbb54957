// The functions that build graphs. Each checks its operands and infers its result at once.
#pragma once

#include <functional>
#include <vector>

#include "ir/node.h"

namespace tpu::ir {

// Throws NotImplemented unless `dtype` is of one of `kinds`.
void require_kind(DType dtype, Kinds kinds);

// Leaves. Constants and scalars have rank 0.

// A number that is part of the program.
Value constant(double value, DType dtype);
Value integer_constant(int64_t value, DType dtype);
// A number that is passed when the program runs, so that changing it compiles nothing.
Value scalar(double value, DType dtype);
Value integer_scalar(int64_t value, DType dtype);
// The ends of a dtype's range, which for floats are the infinities.
Value lowest(DType dtype);
Value highest(DType dtype);
Value zeros(const Dims& shape, DType dtype);
// The node itself has rank 1, and is broadcast.
Value iota(const Dims& shape, int64_t axis, DType dtype);
// The narrowest dtype that can index an axis of `size`. TPUs only emulate 64 bits.
DType index_dtype(int64_t size);

// Elementwise ops. Operands have one dtype, and broadcast as in NumPy.

Value unary(Op op, const Value& x);
Value binary(Op op, const Value& a, const Value& b);
Value where(const Value& condition, const Value& a, const Value& b);
// Converts as PyTorch does: to bool by comparing with zero, from complex by the real part.
Value convert(const Value& x, DType dtype);
inline Value widen(const Value& x) { return convert(x, wide(x.dtype())); }
// Between dtypes of different widths, the narrower side has an extra last axis.
Value bitcast(const Value& x, DType dtype);
// 32 random bits from Threefry-2x32-20: the two words of its output, XORed.
Value threefry(const Value& key0, const Value& key1, const Value& count0, const Value& count1);

// Shapes. Axes are never negative here.

Value reshape(const Value& x, const Dims& shape);
Value unsqueeze(const Value& x, int64_t axis);
Value transpose(const Value& x, const Dims& permutation);
Value move_axis(const Value& x, int64_t from, int64_t to);
Dims inverse_permutation(const Dims& permutation);
// Adds axes; those of `x` become `axes`, which ascend.
Value broadcast(const Value& x, const Dims& shape, const Dims& axes);
Value broadcast_to(const Value& x, const Dims& shape);
Dims broadcast_shapes(const Dims& a, const Dims& b);
Value slice(const Value& x, const Dims& start, const Dims& shape);
Value update(const Value& x, const Value& part, const Dims& start);
Value narrow(const Value& x, int64_t axis, int64_t start, int64_t size);
// The starts are operands of rank 0. A window that would overhang is moved until it fits.
Value dynamic_slice(const Value& x, const Values& start, const Dims& shape);
Value dynamic_update(const Value& x, const Value& part, const Values& start);
Value concat(const Values& parts, int64_t axis);
// Cuts or extends each axis at its end, with zeros.
Value resize(const Value& x, const Dims& shape);
// Adds `low` and `high` copies of `fill` at the ends of an axis. A negative number cuts.
Value extend(const Value& x, int64_t axis, int64_t low, int64_t high, const Value& fill);
Value reverse(const Value& x, const Dims& axes);

// Ops across elements. A combiner is Add, Mul, Max, Min, Xor or LogAddExp.

Value identity_of(Op combiner, DType dtype);
Value combine(Op combiner, const Value& a, const Value& b);
// The axes are dropped.
Value reduce(Op combiner, const Value& x, const Dims& axes);
// Inclusive.
Value scan(Op combiner, const Value& x, int64_t axis);

struct Sorted {
  Value values;
  Value indices;
};
// Stable, with NaN above everything. Operands: `x` and its positions along the axis.
Sorted sort(const Value& x, int64_t axis, bool descending);
Value sorts_last(DType dtype, bool descending);

// Multiplies the last two axes; the others are equal batch axes. The result has the wide dtype.
Value matmul(const Value& a, const Value& b, Precision precision);
Value swap_last_axes(const Value& x);

// Products whose rows fall into consecutive groups of `sizes`. Rows after the last group are
// ignored. The result has the dtype of the operands.
// [rows, k] times [groups, k, n] is [rows, n]. [rows, k] times [rows, n] is [groups, k, n].
Value ragged_matmul(const Value& a, const Value& b, const Value& sizes, Precision precision);

// Indexes as NumPy does. `indices` have one shape, and there is one for each of `axes`, which
// ascend. Indices out of range are clamped.
Value gather(const Value& x, const Dims& axes, const Values& indices);
// Where the axes of the indices go in the result: in place if `axes` are adjacent, else first.
int64_t index_position(const Dims& axes);
Dims gathered_shape(const Dims& shape, const Dims& axes, const Dims& index_shape);
// The inverse of gather. The combiner may also be Select, to overwrite. Indices out of range
// are dropped. Operands: `x`, `updates`, the indices.
Value scatter(Op combiner, const Value& x, const Dims& axes, const Values& indices,
              const Value& updates);

// `x` is [batch, channels, ...], and `kernel` [outputs, channels of a group, ...]. The result has
// the wide dtype.
Value convolve(const Value& x, const Value& kernel, const Slides& slides, Precision precision,
               int64_t channel_groups, int64_t batch_groups = 1);
Value pool(Op combiner, const Value& x, const Slides& slides);
// The label of the first greatest element of each window, or of its last NaN.
Value arg_pool(const Value& x, const Value& labels, const Slides& slides);

// Along the last axis.
Value fft(const Value& x, Transform transform, int64_t length);

// The functions are called at once, to build regions. They may use any value from outside, and
// build anything but a collective. What does not depend on a loop's state is computed before the
// loop, but for loops and branches. A failed check ends the loop.
Values while_loop(const Values& initial, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body);
// The body also gets the number of its turn, in the dtype of `turns`.
Values for_loop(const Value& turns, const Values& initial,
                const std::function<Values(const Value&, const Values&)>& body);
Values for_loop(int64_t turns, const Values& initial,
                const std::function<Values(const Value&, const Values&)>& body);

// Only the side that `condition` chooses runs. Both give values of the same types.
Values branch(const Value& condition, const std::function<Values()>& if_true,
              const std::function<Values()>& if_false);

Values call(std::shared_ptr<const Foreign> function, const Values& arguments,
            const std::vector<Type>& results, std::vector<Dims> own_shapes = {});

// A collective of `x` among the ranks.
Value exchange(const Collective& collective, const Value& x);

// Scaled dot-product attention over [batch, heads, length, features], with grouped queries.
// It stays one node so that each platform can choose how to compute it.
struct Attention {
  Value query, key, value;
  Value scale;
  Value bias;  // Of rank 4, broadcast against the scores; optional.
  // How many keys there are, if the rest of the key, value and bias is padding; optional.
  Value key_count;
  // Scalars, or none. The weights are dropped as if they were one tensor and it went through
  // dropout, but the mask is drawn anew for each tile, forward and backward.
  struct Dropout {
    Value key_low, key_high;
    // The probability of keeping a weight, and what those are multiplied by.
    Value keep, factor;
    // The sizes of the weights without padding.
    Value heads, rows, columns;
  } dropout;
  // Of [batch, length]. Where each query lies among the keys, if not at its own index; optional.
  Value positions;
  // Of [batch, length]. A query sees the keys of its own segment alone; optional.
  Value query_segments, key_segments;
  Value output, log_sum_exp, output_grad;  // For gradients only.
  bool has_bias_grad = false;
  // Query i sees the keys from i - behind to i + ahead. Causal attention has nothing ahead.
  static constexpr int64_t kUnlimited = 1 << 30;
  int64_t behind = kUnlimited, ahead = kUnlimited;
  Precision precision = Precision::Highest;

  // Gives the output and the log-sum-exp of the scores; or, if there is an `output_grad`, the
  // gradients of the query, the key, the value and perhaps the bias.
  Values build() const;
  // Takes `node` apart again, with `operands` in place of its own.
  static Attention of(const Node& node, const Values& operands);
};

// Is `x`; but nothing is computed from it before `anchor` has been.
Value after(const Value& x, const Value& anchor);

}  // namespace tpu::ir
