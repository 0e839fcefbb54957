#pragma once

#include <array>
#include <cstdint>

namespace tpu::cpu_kernels {

// Attention of a few queries, with the meaning of ir::Attention.
struct Attention {
  const float* query;  // [batch, heads, length, depth]
  const void* key;     // [batch, key_heads, key_capacity, depth]
  const void* value;   // [batch, key_heads, key_capacity, value_depth]
  const float* bias;
  float* result;  // [batch, heads, length, value_depth]
  std::array<int64_t, 4> bias_shape;
  int64_t batch, heads, key_heads, length, key_capacity, key_count, depth, value_depth;
  float scale;
  bool causal;
  bool bfloat16;  // Of the key and the value, which are float32 otherwise.
};

void attend(const Attention& attention);

}  // namespace tpu::cpu_kernels
