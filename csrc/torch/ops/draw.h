// Random bits. Those of an element are a function of the op's key and its own position.
#pragma once

#include <ATen/MemoryOverlap.h>

#include <cmath>
#include <numbers>

#include "torch/device/chip_generator.h"
#include "torch/device/generator.h"
#include "torch/ops/common.h"

namespace tpu::ops {

using Generator = std::optional<at::Generator>;

class Draw {
 public:
  Draw(const Call& call, const Generator& generator, const Dims& shape) {
    const Values key = random_key(generator, call.device());
    key_low_ = key[0];
    key_high_ = key[1];
    // The sizes are run-time scalars, so that padding leaves every position where it was.
    const DType dtype = product(shape) >> 32 == 0 ? DType::U32 : DType::U64;
    position_ = shape.empty() ? constant(0, dtype) : iota(shape, 0, dtype);
    for (int64_t axis = 1; axis < shape.size(); ++axis) {
      position_ = position_ * integer_scalar(shape[axis], dtype) + iota(shape, axis, dtype);
    }
  }
  Draw(const Call& call, const Generator& generator, const Tensor& destination)
      : Draw(call, generator, to_dims(destination.sizes())) {
    at::assert_no_internal_overlap(destination);
  }

  // The source for one turn of a loop, whose body is built only once.
  Draw at_turn(V turn) {
    Draw other = *this;
    const Value number = convert(turn, DType::U32), stream = integer_constant(words_++, DType::U32);
    other.key_high_ = threefry(key_low_, key_high_, number, ~stream);
    other.words_ = 0;
    return other;
  }

  // Each call gives fresh ones.
  Value bits() {
    Value stream = integer_constant(words_++ << 28, DType::U32);
    if (uses_chip_generator() && position_.numel() > 1)
      return chip_bits(threefry(key_low_, key_high_, iota({4}, 0, DType::U32), stream),
                       position_.shape());
    if (position_.dtype() == DType::U64) stream = stream | convert(position_ >> 32, DType::U32);
    return threefry(key_low_, key_high_, convert(position_, DType::U32), stream);
  }
  Value long_bits() {
    const Value high = convert(bits(), DType::U64) << 32;
    return high | convert(bits(), DType::U64);
  }

  // In [0, 1), with no more digits than `dtype` keeps, so that rounding cannot reach 1.
  Value uniform(DType dtype) {
    if (is(wide(dtype), kComplex)) {
      const Value first = uniform(real_dtype(dtype));
      return complex(first, uniform(real_dtype(dtype)));
    }
    require_kind(dtype, kFloat);
    const int digits = digits_of(dtype);
    const Value whole = digits > 32 ? long_bits() >> (64 - digits) : bits() >> (32 - digits);
    return convert(whole, wide(dtype)) * std::ldexp(1.0, -digits);
  }

  // In (0, 1), for distributions with tails.
  Value open_uniform(DType dtype) {
    return maximum(uniform(wide(dtype)), std::ldexp(0.5, -digits_of(wide(dtype))));
  }

  Value normal(DType dtype) {
    if (!is(wide(dtype), kComplex))
      return std::numbers::sqrt2 * erfinv(2 * open_uniform(dtype) - 1);
    const Value first = normal(real_dtype(dtype));
    return complex(first, normal(real_dtype(dtype))) / std::numbers::sqrt2;
  }
  Value exponential(DType dtype) { return -log(open_uniform(dtype)); }
  Value bernoulli(V probability) { return uniform(probability.dtype()) < probability; }

  static int digits_of(DType dtype) {
    if (dtype == DType::F64 || dtype == DType::F32) return dtype == DType::F64 ? 53 : 24;
    TORCH_CHECK_NOT_IMPLEMENTED(width(dtype) == 2, "random numbers are not implemented for '",
                                info(dtype).name, "'");
    return dtype == DType::F16 ? 11 : 8;
  }

 private:
  Value key_low_, key_high_, position_;
  int64_t words_ = 0;
};

}  // namespace tpu::ops
