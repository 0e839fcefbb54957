// One query against all the keys, as attention and its gradient both see it.
#pragma once

#include <cmath>

#include "platform/cpu/kernels/vector/kernels.h"

namespace tpu::cpu_kernels::TPU_ISA {

struct Query {
  int64_t batch, head, position;
};

inline int64_t visible_keys(const Attention& a, int64_t position) {
  return a.causal ? std::min(position + 1, a.key_count) : a.key_count;
}

// Where a query's row is in an array of [batch, heads, length].
inline int64_t row_number(const Attention& a, const Query& query) {
  return (query.batch * a.heads + query.head) * a.length + query.position;
}

inline Matrix transposed(Matrix matrix) {
  matrix.transposed = true;
  return matrix;
}

// Each method is about the vector of keys from `key` on.
class Row {
 public:
  Row(const Attention& a, const Query& query)
      : scale_(a.scale),
        bias_(a.bias),
        has_bias_for_each_(a.bias_shape[3] > 1),
        visible_(static_cast<int32_t>(visible_keys(a, query.position))),
        dropout_(a.dropout.value_or(Attention::Dropout())),
        first_place_(
            ((query.batch * dropout_.heads + query.head) * dropout_.rows + query.position) *
            dropout_.columns) {
    const auto [batches, heads, positions, keys] = a.bias_shape;
    const int64_t plane = (batches > 1 ? query.batch : 0) * heads + (heads > 1 ? query.head : 0);
    if (bias_ != nullptr)
      bias_ += (plane * positions + (positions > 1 ? query.position : 0)) * keys;
  }

  Ints is_visible(int32_t key) const { return lane_numbers() + key < visible_; }

  Floats scores(Floats products, int32_t key, Lanes lanes) const {
    Floats x = products * scale_;
    if (bias_ != nullptr) x += has_bias_for_each_ ? load(bias_ + key, lanes) : splat(*bias_);
    return is_visible(key) ? x : splat(-INFINITY);
  }

  // The same as those of lower/attention.cc.
  Floats dropout_factors(int32_t key) const {
    const Words places = reinterpret_cast<Words>(lane_numbers() + key) + first_place_;
    const auto bits = reinterpret_cast<Ints>(threefry(places) >> 8);
    return __builtin_convertvector(bits, Floats) * 0x1p-24F < dropout_.keep ? splat(dropout_.factor)
                                                                            : Floats{};
  }

 private:
  using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;

  // As lower::expand_threefry, for the first stream.
  Words threefry(Words counter) const {
    constexpr std::array kRotations = {13, 15, 26, 6, 17, 29, 16, 24};
    const std::array key = {dropout_.key_low, dropout_.key_high,
                            dropout_.key_low ^ dropout_.key_high ^ 0x1bd11bda};
    Words x = counter + key[0], y = Words{} + key[1];
    unroll<5>([&](int group) {
      unroll<4>([&](int round) {
        const int rotation = kRotations[group % 2 * 4 + round];
        x += y;
        y = (y << rotation | y >> (32 - rotation)) ^ x;
      });
      x += key[(group + 1) % 3];
      y += key[(group + 2) % 3] + group + 1;
    });
    return x ^ y;
  }

  float scale_;
  const float* bias_;
  bool has_bias_for_each_;
  int32_t visible_;
  Attention::Dropout dropout_;
  uint32_t first_place_;
};

}  // namespace tpu::cpu_kernels::TPU_ISA
