#include "cpu_kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "cpu_kernels/matmul.h"
#include "cpu_kernels/parallel.h"

namespace tpu::cpu_kernels {
namespace {

// A row that may attend to nothing becomes zeros.
void softmax(std::span<float> scores) {
  float peak = *std::ranges::max_element(scores);
  if (peak == -INFINITY) peak = 0;
  float total = 0;
  for (float& score : scores) total += score = std::exp(score - peak);
  const float inverse = total == 0 ? 1 : 1 / total;
  for (float& score : scores) score *= inverse;
}

// All the queries that share one key head.
void attend_group(const Attention& a, int64_t batch, int64_t key_head) {
  const int64_t heads = a.heads / a.key_heads;
  const int64_t rows = heads * a.length;
  const int64_t group = batch * a.key_heads + key_head;
  const auto matrix = [&](const void* all, int64_t depth) {
    return static_cast<const std::byte*>(all) +
           group * a.key_capacity * depth * (a.bfloat16 ? 2 : 4);
  };

  std::vector<float> scores(rows * a.key_count);
  multiply({.rows = a.query + group * rows * a.depth,
            .matrix = matrix(a.key, a.depth),
            .result = scores.data(),
            .row_count = rows,
            .depth = a.depth,
            .columns = a.key_count,
            .bfloat16 = a.bfloat16,
            .transposed = true});
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t position = row % a.length;
    const auto [batches, bias_heads, positions, keys] = a.bias_shape;
    const int64_t head = key_head * heads + row / a.length;
    const float* bias = a.bias + ((batch % batches * bias_heads + head % bias_heads) * positions +
                                  position % positions) *
                                     keys;
    const auto line = std::span(scores).subspan(row * a.key_count, a.key_count);
    for (int64_t key = 0; key < a.key_count; ++key) {
      line[key] =
          a.causal && key > position ? -INFINITY : line[key] * a.scale + bias[keys > 1 ? key : 0];
    }
    softmax(line);
  }
  multiply({.rows = scores.data(),
            .matrix = matrix(a.value, a.value_depth),
            .result = a.result + group * rows * a.value_depth,
            .row_count = rows,
            .depth = a.key_count,
            .columns = a.value_depth,
            .bfloat16 = a.bfloat16,
            .transposed = false});
}

}  // namespace

void attend(const Attention& attention) {
  parallel_for(attention.batch * attention.key_heads, [&](int64_t group) {
    attend_group(attention, group / attention.key_heads, group % attention.key_heads);
  });
}

}  // namespace tpu::cpu_kernels
