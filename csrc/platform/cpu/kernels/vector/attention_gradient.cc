// The weights are computed again for a few queries at a time, as in Dao et al., "FlashAttention"
// (2022), and so never leave the cache.
#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/vector/attention_row.h"
#include "platform/cpu/kernels/vector/tile.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

// The keys' sums are added to once for each this many queries.
constexpr int64_t kBlockQueries = 32;

// A matrix of [depth, columns], copied to be the right side of products.
class Factor {
 public:
  Factor(const Matrix& source, int64_t depth, int64_t columns)
      : room_(Panels::floats(depth, columns)), panels_{room_.data(), depth, columns} {
    panels_.fill(source);
  }

  // The strip times the first rows and columns of this.
  void multiply(const Strip& strip, int64_t depth, int64_t columns, const Sums& sums) const {
    for (int64_t column = 0; column < columns; column += kPanelColumns)
      multiply_tile(strip, {panels_.data, panels_.depth, columns}, column, depth, sums);
  }

 private:
  Scratch room_;
  Panels panels_;
};

// Room for rows that tiles write.
struct Rows {
  Rows(int64_t count, int64_t columns)
      : count(round_up(count, kStripRows)),
        stride(round_up(columns, kLanes)),
        room(this->count * stride) {}

  float* operator[](int64_t row) const { return room.data() + row * stride; }
  void clear() const { std::fill_n(room.data(), count * stride, 0); }

  int64_t count, stride;
  Scratch room;
};

// The gradients that one head of queries gives.
class Head {
 public:
  Head(const Attention& a, const AttentionGradient& g, int64_t batch, int64_t head)
      : a_(a),
        g_(g),
        batch_(batch),
        head_(head),
        key_head_(head / (a.heads / a.key_heads)),
        queries_(a.query.of(batch, head)),
        output_grads_(g.output_grad.of(batch, head)),
        keys_(a.key.of(batch, key_head_), a.key_count, a.depth),
        transposed_keys_(transposed(a.key.of(batch, key_head_)), a.depth, a.key_count),
        transposed_values_(transposed(a.value.of(batch, key_head_)), a.value_depth, a.key_count),
        weights_(kBlockQueries, a.key_count),
        score_grads_(kBlockQueries, a.key_count),
        key_grads_(a.key_count, a.depth),
        value_grads_(a.key_count, a.value_depth) {}

  void run() const {
    key_grads_.clear();
    value_grads_.clear();
    for (int64_t top = 0; top < a_.length; top += kBlockQueries) {
      const int64_t rows = std::min(kBlockQueries, a_.length - top);
      const int64_t keys = round_up(visible_keys(a_, top + rows - 1), kStripRows);
      for (int64_t row = 0; row < rows; row += kStripRows)
        differentiate_strip(top + row, std::min(kStripRows, rows - row), keys);
      add_for_keys(score_grads_, keys, queries_.from(top, 0), rows, a_.depth, key_grads_);
      add_for_keys(weights_, keys, output_grads_.from(top, 0), rows, a_.value_depth, value_grads_);
    }
    write_for_keys(key_grads_, a_.depth, g_.key_grad);
    write_for_keys(value_grads_, a_.value_depth, g_.value_grad);
  }

 private:
  // Fills in the first `keys` columns of its rows of the block, and writes its queries' gradients.
  void differentiate_strip(int64_t top, int64_t rows, int64_t keys) const {
    const int64_t count = visible_keys(a_, top + rows - 1), first = top % kBlockQueries;
    const Scratch room(Strip::floats(std::max(a_.depth, a_.value_depth)));
    transposed_keys_.multiply(Strip::of(queries_.from(top, 0), rows, a_.depth, room.data()),
                              a_.depth, count, {weights_[first], weights_.stride});
    transposed_values_.multiply(
        Strip::of(output_grads_.from(top, 0), rows, a_.value_depth, room.data()), a_.value_depth,
        count, {score_grads_[first], score_grads_.stride});
    for (int64_t r = 0; r < rows; ++r) differentiate_row(top + r, keys);

    const Rows sums(kStripRows, a_.depth);
    keys_.multiply({score_grads_[first], rows, score_grads_.stride, 1}, count, a_.depth,
                   {sums[0], sums.stride});
    for (int64_t r = 0; r < rows; ++r)
      copy(sums[r], a_.depth,
           g_.query_grad + ((batch_ * a_.length + top + r) * a_.heads + head_) * a_.depth);
  }

  // Turns products with the keys into the weights after dropout, and products with the values into
  // the gradients of the former.
  [[gnu::flatten]] void differentiate_row(int64_t position, int64_t keys) const {
    const Query query{batch_, head_, position};
    const Row row(a_, query);
    const float log_sum_exp = g_.log_sum_exp[row_number(a_, query)], mean = mean_grad(position);
    float *weights = weights_[position % kBlockQueries],
          *grads = score_grads_[position % kBlockQueries];
    int32_t key = 0;
    for (const int64_t count = visible_keys(a_, position); key < count; key += kLanes) {
      const Floats x = row.scores(load(weights + key), key, first_lanes(count - key)) - log_sum_exp;
      const Floats weight = exp_of_negative(x > 0 ? Floats{} : x);
      const Floats factors = a_.dropout ? row.dropout_factors(key) : splat(1);
      const Floats grad = weight * (load(grads + key) * factors - mean) * a_.scale;
      store(weights + key, row.is_visible(key) ? weight * factors : Floats{});
      store(grads + key, row.is_visible(key) ? grad : Floats{});
    }
    for (; key < keys; key += kLanes) {
      store(weights + key, Floats{});
      store(grads + key, Floats{});
    }
  }

  // That of a row's weights, weighted by themselves, is the output's times the output.
  float mean_grad(int64_t position) const {
    Floats sums{};
    with_elements(g_.output.of(batch_, head_).from(position, 0), [&](const auto* output) {
      const auto* grad = static_cast<decltype(output)>(output_grads_.from(position, 0).data);
      for (int64_t i = 0; i < a_.value_depth; i += kLanes) {
        const Lanes lanes = first_lanes(a_.value_depth - i);
        sums += load(output + i, lanes) * load(grad + i, lanes);
      }
    });
    return add_lanes(std::array{sums})[0];
  }

  // Adds the transpose of a block of [rows, keys] times a matrix of [rows, columns].
  static void add_for_keys(const Rows& block, int64_t keys, const Matrix& matrix, int64_t rows,
                           int64_t columns, const Rows& sums) {
    const Factor factor(matrix, rows, columns);
    for (int64_t key = 0; key < keys; key += kStripRows) {
      factor.multiply({block[0] + key, kStripRows, 1, block.stride}, rows, columns,
                      {sums[key], sums.stride, true});
    }
  }

  void write_for_keys(const Rows& sums, int64_t columns, float* result) const {
    for (int64_t key = 0; key < g_.padded_keys; ++key) {
      float* row = result + ((batch_ * g_.padded_keys + key) * a_.heads + head_) * columns;
      key < a_.key_count ? copy(sums[key], columns, row) : std::fill(row, row + columns, 0);
    }
  }

  const Attention& a_;
  const AttentionGradient& g_;
  int64_t batch_, head_, key_head_;
  Matrix queries_, output_grads_;
  Factor keys_, transposed_keys_, transposed_values_;
  Rows weights_, score_grads_, key_grads_, value_grads_;
};

}  // namespace

void attend_backward(const Attention& a, const AttentionGradient& gradient) {
  constexpr int64_t kLeastSharedWork = 1 << 16;
  const int64_t heads = a.batch * a.heads;
  parallel_for(
      heads, [&](int64_t task) { Head(a, gradient, task / a.heads, task % a.heads).run(); },
      heads * a.length * a.key_count * a.depth >= kLeastSharedWork);
}

}  // namespace tpu::cpu_kernels::TPU_ISA
