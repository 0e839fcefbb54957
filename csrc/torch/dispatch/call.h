#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>

#include "ir/node.h"

namespace tpu::device {

// The device of the arguments. All tensors must be on it, but for CPU scalars and indices.
c10::Device common_device(c10::ArrayRef<c10::IValue> arguments, const char* op);

// One call of an op in any of its forms: functional, in-place or out=.
class Call {
 public:
  enum class Form : uint8_t { Functional, InPlace, Out };

  // In the out= form, the last `result_count` arguments are the destinations.
  Call(const char* op, Form form, c10::ArrayRef<c10::IValue> arguments, size_t result_count);

  c10::DeviceIndex device() const { return device_.index(); }
  Form form() const { return form_; }
  const c10::IValue& argument(size_t index) const { return arguments_[index]; }
  size_t argument_count() const { return arguments_.size(); }

  // Undefined in the functional form until it has been defined.
  const at::Tensor& output(size_t index = 0) const;
  ir::DType dtype(size_t index = 0) const;
  // Allocates an output, or checks and resizes the one that was given. Empty strides mean
  // contiguous ones.
  void define_output(size_t index, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     c10::ScalarType type);
  void define_output(size_t index, c10::IntArrayRef sizes, c10::MemoryFormat format,
                     c10::ScalarType type);
  // Defines the first output with the sizes, dtype and order in memory of `model`.
  void define_output_like(const at::Tensor& model);
  // Defines it with `infer`, which gives the common dtype of the arguments, unless a recent call
  // had arguments of the same layouts.
  ir::DType define_cached_output(ir::DType (*infer)(Call&));
  bool outputs_are_empty() const;

  // From now on, arguments that are read as values are converted to `common` and then `compute`.
  void promote(ir::DType common, ir::DType compute) { promotion_ = {common, compute}; }
  // A tensor or a number; null for an optional one that is missing.
  ir::Value value(size_t index) const;

  // Writes a value to each output, defining it from the value if need be. A null value leaves
  // its output undefined.
  void finish(const ir::Values& values);
  // For ops that are composed of others.
  void finish(const at::Tensor& result);
  // For ops that return something besides fresh values.
  using Returns = c10::SmallVector<c10::IValue, 3>;
  void finish(Returns returns);
  Returns take_returns();

 private:
  struct Promotion {
    ir::DType common, compute;
  };
  struct Output {
    at::Tensor fresh;
    bool defined = false;
  };

  const char* op_;
  Form form_;
  c10::ArrayRef<c10::IValue> arguments_;
  c10::Device device_;
  c10::SmallVector<Output, 3> outputs_;
  std::optional<Promotion> promotion_;
  Returns returns_;
};

// Registers `kernel` for an ATen overload such as "add.Tensor", and for the in-place and out=
// overloads that take the same arguments.
using Kernel = std::function<void(Call&)>;
void define(const char* overload, const Kernel& kernel);

// Runs `definitions` when the backend is registered.
struct OpFamily {
  explicit OpFamily(void (*definitions)()) noexcept;
};

}  // namespace tpu::device
