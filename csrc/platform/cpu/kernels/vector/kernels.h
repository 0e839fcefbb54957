#pragma once

#include "platform/cpu/kernels/problems.h"
#include "platform/cpu/kernels/vector/simd.h"

namespace tpu::cpu_kernels::TPU_ISA {

void multiply(const Product& product);
void convolve(const Convolution& convolution);
void attend(const Attention& attention);
void attend_backward(const Attention& attention, const AttentionGradient& gradient);
void attend_to_pages(const PagedAttention& attention);
void multiply_packed(const PackedProduct& product);
void reduce(const Reduction& reduction);

// For one pair of matrices, of which `b` is read once and where it lies. With `pairs`, both hold
// two bfloat16 of their depth in place of each float.
void multiply_few_rows(Product product, bool pairs);

// False if it would be no faster, or if a sum is not finite: the transforms would spread that to
// the neighbours. The result is then still to be computed.
bool convolve_by_winograd(const Convolution& convolution);

// What follows the sums of one channel of a convolution.
class Epilogue {
 public:
  Epilogue(const Convolution& c, int64_t channel)
      : result_(c.result),
        residual_(c.residual),
        before_(c.before == nullptr ? 0 : c.before[channel]),
        scale_(c.scale == nullptr ? 1 : c.scale[channel]),
        after_(c.after == nullptr ? -0.F : c.after[channel]),
        floor_(c.floor) {}

  // To all lanes, or to those given.
  void write(int64_t offset, Floats sums, auto... lanes) const {
    Floats y = (sums + before_) * scale_ + after_;
    if (residual_ != nullptr) y += load(residual_ + offset, lanes...);
    store(result_ + offset, y < floor_ ? splat(floor_) : y, lanes...);
  }

 private:
  float* result_;
  const float* residual_;
  float before_, scale_, after_, floor_;
};

// Calls visit with the matrix's data as a pointer to its elements.
template <class Visit>
void with_elements(const Matrix& matrix, const Visit& visit) {
  matrix.bfloat16 ? visit(static_cast<const BFloat16*>(matrix.data))
                  : visit(static_cast<const float*>(matrix.data));
}

}  // namespace tpu::cpu_kernels::TPU_ISA
