// The fused ops of attention. dispatch/attention.cc sends scaled_dot_product_attention here.
#include <cmath>

#include "torch/device/generator.h"
#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

using Number = std::optional<int64_t>;

Attention attention_of(V query, V key, V value, std::optional<double> scale) {
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  return {.query = query,
          .key = key,
          .value = value,
          .scale = scalar(factor, wide(query.dtype())),
          .precision = matmul_precision()};
}

void add_mask(Attention& in, Value mask, bool causal) {
  const DType dtype = in.query.dtype();
  if (mask && mask.dtype() == DType::Bool) mask = where(mask, constant(0, dtype), lowest(dtype));
  while (mask && mask.rank() < 4) mask = unsqueeze(mask, 0);
  in.bias = mask;
  if (causal) in.ahead = 0;
}

void add_dropout(Attention& in, double p, V key_low, V key_high) {
  TORCH_CHECK(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  const Dims weights{in.query.size(0), in.query.size(1), in.query.size(2), in.key.size(2)};
  const DType dtype = product(weights) >> 32 == 0 ? DType::U32 : DType::U64;
  in.dropout = {
      convert(key_low, DType::U32),      convert(key_high, DType::U32),
      scalar(1 - p, DType::F32),         scalar(p == 1 ? 0 : 1 / (1 - p), in.scale.dtype()),
      integer_scalar(weights[1], dtype), integer_scalar(weights[2], dtype),
      integer_scalar(weights[3], dtype)};
}

// The two words of the key take the places of the seed and the offset.
Call::Returns attend(Call& call, V query, V key, V value, V mask, double dropout, bool causal,
                     bool /*return_debug_mask*/, std::optional<double> scale) {
  TORCH_CHECK(query.rank() == 4 && key.rank() == 4, "fused attention expected four dimensions");
  const auto tensor = [&](V x) { return to_tensor(x, call.device()); };
  Attention attention = attention_of(query, key, value, scale);
  add_mask(attention, mask, causal);
  Tensor seed = tensor(constant(0, DType::S64)), offset = seed;
  if (dropout != 0) {
    const Values words = random_key(std::nullopt, call.device());
    add_dropout(attention, dropout, words[0], words[1]);
    seed = tensor(convert(words[0], DType::S64));
    offset = tensor(convert(words[1], DType::S64));
  }
  const Values results = attention.build();
  return {tensor(results[0]),
          tensor(results[1]),
          Tensor(),
          Tensor(),
          query.size(2),
          key.size(2),
          seed,
          offset,
          Tensor()};
}

Values attend_backward(Call& call, V grad, V query, V key, V value, V mask,
                       std::array<bool, 4> wanted, V output, V log_sum_exp) {
  constexpr size_t kDropout = 12, kCausal = 13, kSeed = 14, kScale = 16;
  Attention attention = attention_of(query, key, value, call.argument(kScale).toOptional<double>());
  add_mask(attention, mask, call.argument(kCausal).toBool());
  if (const double p = call.argument(kDropout).toDouble(); p != 0)
    add_dropout(attention, p, call.value(kSeed), call.value(kSeed + 1));
  attention.output = output;
  attention.log_sum_exp = log_sum_exp;
  attention.output_grad = convert(grad, query.dtype());
  attention.has_bias_grad = wanted[3] && mask && mask.dtype() != DType::Bool;
  Values gradients = attention.build();
  if (!attention.has_bias_grad) return {gradients[0], gradients[1], gradients[2], Value()};
  gradients[3] = reshape(gradients[3], mask.shape());
  return gradients;
}

// FlashAttention's operands are [batch, length, heads, features]; or with no batch they are
// sequences one after another, which begin at some `starts`. Its window is aligned to their ends.
class Sequences {
 public:
  Sequences(V query, V key, V value, V query_starts, V key_starts, std::optional<double> scale)
      : is_packed_(query_starts) {
    for (const Value* x : {&query, &key, &value}) {
      TORCH_CHECK(x->rank() == (is_packed_ ? 3 : 4) && (!is_packed_ || key_starts),
                  "expected [tokens, heads, features] and where the queries' and the keys' "
                  "sequences start, or [batch, length, heads, features], but got ",
                  str(x->shape()));
    }
    in = attention_of(by_heads(query), by_heads(key), by_heads(value), scale);
    if (!is_packed_) {
      const Value row = iota({query.size(0), query.size(1)}, 1, DType::S32);
      if (query.size(1) != key.size(1))
        positions_ = row + size_like(row, key.size(1) - query.size(1));
      return;
    }
    TORCH_CHECK(query_starts.rank() == 1 && query_starts.numel() > 1 &&
                    key_starts.shape() == query_starts.shape() &&
                    is(query_starts.dtype(), kInteger) && is(key_starts.dtype(), kInteger),
                "expected equally many integers for the starts of the queries and of the keys, and "
                "their ends, but got ",
                str(query_starts.shape()), " and ", str(key_starts.shape()));
    query_ends_ = ends_of(query_starts, query.size(0));
    key_ends_ = ends_of(key_starts, key.size(0));
    in.query_segments = segments_of(query_ends_, query.size(0));
    in.key_segments = segments_of(key_ends_, key.size(0));
    if (query_starts.node() != key_starts.node()) align_ends();
    // What follows the last sequence sees nothing.
    in.key_segments =
        in.key_segments +
        convert(in.key_segments == size_like(key_ends_, key_ends_.numel()), DType::S32);
  }

  // Only the first `counts` keys of each sequence are in use.
  void shorten(V key_starts, V counts) {
    TORCH_CHECK(is_packed_ && counts.shape() == key_ends_.shape(),
                "expected a count of keys for each packed sequence, but got ", str(counts.shape()));
    key_ends_ =
        convert(narrow(key_starts, 0, 0, counts.numel()), DType::S32) + convert(counts, DType::S32);
    const Value column = iota(in.key_segments.shape(), 1, DType::S32);
    in.key_segments =
        where(column < gather(key_ends_, {0}, {in.key_segments}), in.key_segments, -1);
    align_ends();
  }

  void set_window(bool causal, Number behind, Number ahead) {
    const auto limit = [](Number given) {
      return given.value_or(-1) < 0 ? Attention::kUnlimited
                                    : std::min(*given, Attention::kUnlimited);
    };
    in.behind = limit(behind);
    in.ahead = causal ? 0 : limit(ahead);
    if (std::min(in.behind, in.ahead) < Attention::kUnlimited) in.positions = positions_;
  }

  Value by_heads(V x) const { return transpose(batched(x), {0, 2, 1, 3}); }
  Value by_tokens(V x) const { return unbatched(transpose(x, {0, 2, 1, 3})); }
  Value batched(V x) const { return is_packed_ ? unsqueeze(x, 0) : x; }
  Value unbatched(V x) const { return is_packed_ ? reshape(x, remove_axes(x.shape(), {0})) : x; }

  Attention in;

 private:
  static Value ends_of(V starts, int64_t tokens) {
    const Value all = convert(starts, DType::S32);
    const Value ends = narrow(all, 0, 1, all.numel() - 1);
    check((ends < narrow(all, 0, 0, ends.numel())) | (ends > size_like(ends, tokens)),
          {Violation::BadValue});
    return ends;
  }
  static Value segments_of(V ends, int64_t tokens) {
    const Value token = iota({1, tokens, ends.numel()}, 1, DType::S32);
    return sum(convert(token >= ends, DType::S32), {2});
  }
  void align_ends() {
    positions_ = iota(in.query_segments.shape(), 1, DType::S32) +
                 gather(key_ends_ - query_ends_, {0}, {in.query_segments});
  }

  bool is_packed_;
  Value query_ends_, key_ends_, positions_;
};

Values flash(Call& call, V query, Value key, Value value, V query_starts, Value key_starts,
             int64_t /*most_queries*/, int64_t /*most_keys*/, double dropout, bool causal,
             bool /*return_debug_mask*/, std::optional<double> scale, Number behind, Number ahead,
             V key_counts, V slopes) {
  constexpr size_t kPageTable = 15;
  TORCH_CHECK_NOT_IMPLEMENTED(!slopes, "flash attention on device \"tpu\" takes no ALiBi slopes");
  if (const Value table = call.argument_count() > kPageTable ? call.value(kPageTable) : Value()) {
    TORCH_CHECK(
        key_counts && table.rank() == 2 && key.rank() == 4 && value.rank() == 4,
        "with a block_table, expected seqused_k and pages of [pages, tokens, heads, features]");
    const Value first = iota({table.size(0) + 1}, 0, DType::S32);
    key_starts = first * size_like(first, table.size(1) * key.size(1));
    for (Value* x : {&key, &value}) {
      *x = reshape(gather(*x, {0}, {flatten(convert(table, DType::S32))}),
                   {table.numel() * x->size(1), x->size(2), x->size(3)});
    }
  }
  Sequences sequences(query, key, value, query_starts, key_starts, scale);
  if (key_counts) sequences.shorten(key_starts, key_counts);
  sequences.set_window(causal, behind, ahead);
  Value state = zeros({2}, DType::U64);
  if (dropout != 0) {
    const Values words = random_key(std::nullopt, call.device());
    add_dropout(sequences.in, dropout, words[0], words[1]);
    state = convert(concat({flatten(words[0]), flatten(words[1])}, 0), DType::U64);
  }
  const Values results = sequences.in.build();
  return {sequences.by_tokens(results[0]), sequences.unbatched(results[1]), state,
          zeros({}, DType::U64), zeros({0}, query.dtype())};
}

Values flash_backward(V grad, V query, V key, V value, V output, V log_sum_exp, V query_starts,
                      V key_starts, int64_t /*most_queries*/, int64_t /*most_keys*/, double dropout,
                      bool causal, V state, V /*unused*/, std::optional<double> scale,
                      Number behind, Number ahead) {
  Sequences sequences(query, key, value, query_starts, key_starts, scale);
  sequences.set_window(causal, behind, ahead);
  const auto word = [&](int64_t i) { return reshape(narrow(state, 0, i, 1), {}); };
  if (dropout != 0) add_dropout(sequences.in, dropout, word(0), word(1));
  sequences.in.output = sequences.by_heads(output);
  sequences.in.log_sum_exp = convert(sequences.batched(log_sum_exp), wide(query.dtype()));
  sequences.in.output_grad = sequences.by_heads(grad);
  Values gradients = sequences.in.build();
  for (Value& gradient : gradients) gradient = sequences.by_tokens(gradient);
  return gradients;
}

const OpFamily kAttention([] {
  lower("_scaled_dot_product_fused_attention_overrideable", attend);
  lower("_scaled_dot_product_fused_attention_overrideable_backward", attend_backward);
  lower("_flash_attention_forward", flash);
  lower("_flash_attention_backward", flash_backward);
});

}  // namespace
}  // namespace tpu::ops
