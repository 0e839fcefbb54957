// Between PyTorch's vocabulary and the core's.
#pragma once

#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include "ir/build/builder.h"
#include "support/error.h"

namespace tpu::device {

// Throws NotImplementedError for a dtype that XLA lacks.
ir::DType to_dtype(c10::ScalarType type);
c10::ScalarType to_scalar_type(ir::DType dtype);

inline ir::Dims to_dims(c10::IntArrayRef sizes) { return {sizes.begin(), sizes.end()}; }
inline c10::IntArrayRef to_sizes(const ir::Dims& dims) { return {dims.begin(), dims.end()}; }

// A run-time input of the program. The checked form throws if the number does not fit.
ir::Value to_value(const c10::Scalar& number, ir::DType dtype);
ir::Value to_checked_value(const c10::Scalar& number, ir::DType dtype);

// From torch.set_float32_matmul_precision.
ir::Precision matmul_precision();
// From cuDNN's switch for TF32, which is on by default.
ir::Precision convolution_precision();
// Sets both for the whole process, whatever PyTorch's switches say. Gives what it replaces.
std::optional<ir::Precision> override_precision(std::optional<ir::Precision> precision);

// `raise` throws the exception for a bad index, which C++ has no type for.
void raise_bad_indices_with(void (*raise)(const std::string& message));
[[noreturn]] void throw_to_torch(const Error& error, std::string_view op);

// Runs `body`, turning the core's errors into the exceptions that PyTorch's users catch.
template <class Body>
decltype(auto) translate_errors(const Body& body, std::string_view op = "") {
  try {
    return body();
  } catch (const Error& error) {
    throw_to_torch(error, op);
  }
}

}  // namespace tpu::device
