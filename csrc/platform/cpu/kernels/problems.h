// What the vectorised kernels compute, in terms of plain memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "ir/dtype.h"
#include "ir/op.h"

namespace tpu::cpu_kernels {

struct Matrix {
  const void* data;
  int64_t stride;  // Between rows, or between columns if it is transposed.
  bool bfloat16 = false;
  bool transposed = false;

  Matrix advanced(int64_t elements) const {
    return {static_cast<const std::byte*>(data) + elements * (bfloat16 ? 2 : 4), stride, bfloat16,
            transposed};
  }
  // The part that starts at this element.
  Matrix from(int64_t row, int64_t column) const {
    return advanced(transposed ? column * stride + row : row * stride + column);
  }
};

// [rows, depth] times [depth, columns], for each of `batch` consecutive pairs of matrices.
struct Product {
  Matrix a, b;
  float* result;
  int64_t rows, depth, columns;
  int64_t batch = 1;
};

// A convolution of images, and what follows:
// max((sums + before) * scale + after + residual, floor).
struct Convolution {
  struct Axis {
    int64_t input, output, taps, stride, dilation, padding, input_dilation;
  };

  const float* input;    // [batch, groups, inputs, height, width]
  const float* weights;  // [groups, outputs, inputs, height, width]
  float* result;         // [batch, groups, outputs, height, width]
  int64_t batch, groups, inputs, outputs;
  Axis height, width;
  const float *before, *scale, *after;  // For each channel of the result; optional.
  const float* residual;                // Like the result; optional.
  float floor;
};

// With the meaning of ir::Attention.
struct Attention {
  // A matrix of [length, depth] for each head of each sequence.
  struct Heads {
    Matrix first;
    int64_t batch_stride, head_stride;

    Matrix of(int64_t batch, int64_t head) const {
      return first.advanced(batch * batch_stride + head * head_stride);
    }
  };

  struct Dropout {
    uint32_t key_low, key_high, heads, rows, columns;
    float keep, factor;
  };

  Heads query, key, value;
  const float* bias;  // Optional.
  std::array<int64_t, 4> bias_shape;
  std::optional<Dropout> dropout;
  float* result;       // [batch, length, heads, value_depth]
  float* log_sum_exp;  // [batch, heads, length]; optional.
  int64_t batch, heads, key_heads, length, key_count, depth, value_depth;
  float scale;
  bool causal;
};

// What the gradient of an Attention takes and gives, in place of that one's results.
struct AttentionGradient {
  Attention::Heads output, output_grad;
  const float* log_sum_exp;
  // Of [batch, positions, heads, features], with the heads of the query in all three.
  float *query_grad, *key_grad, *value_grad;
  int64_t padded_keys;
};

// Along the middle axis of [outer, length, inner]: a sum of float32, or an extreme of that or
// int32.
struct Reduction {
  const void* x;
  void* result;
  int64_t outer, length, inner;
  ir::DType dtype;
  ir::Op combiner;
};

// Numbers of any dtype that vector/formats.h reads.
struct Elements {
  const void* data = nullptr;
  ir::DType dtype = ir::DType::F32;

  Elements advanced(int64_t count) const {
    return {data == nullptr ? data : static_cast<const std::byte*>(data) + count * width(dtype),
            dtype};
  }
};

// With the meaning of ir::PagedAttention.
struct PagedAttention {
  const float* query;
  Elements pages;
  const int32_t* table;
  std::span<const int32_t> ends, lengths;
  const float* sinks;  // Optional.
  float* result;
  int64_t rows, heads, key_heads, depth, page_count, page_size, table_width, window;
  float scale;
  float soft_cap;  // Or zero.
};

// With the meaning of ir::PackedMatmul, for one matrix. Its rows and groups are whole words.
struct PackedProduct {
  Elements x, codes, scales;
  Elements offsets;        // Optional.
  const float* code_book;  // Optional.
  float* result;
  int64_t rows, depth, columns, bits, group, block_rows;
  bool high_first;
};

// vector/ is compiled once for each instruction set, into a table of this type.
struct VectorKernels {
  void (*multiply)(const Product&);
  void (*convolve)(const Convolution&);
  void (*attend)(const Attention&);
  void (*attend_backward)(const Attention&, const AttentionGradient&);
  void (*attend_to_pages)(const PagedAttention&);
  void (*multiply_packed)(const PackedProduct&);
  void (*reduce)(const Reduction&);
};

// The table for this CPU. PyTorch's ATEN_CPU_CAPABILITY can choose a lesser one.
const VectorKernels& vector_kernels();

}  // namespace tpu::cpu_kernels
