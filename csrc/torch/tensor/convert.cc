#include "torch/tensor/convert.h"

#include <ATen/Context.h>

#include "ir/build/math.h"

namespace tpu::device {

ir::DType to_dtype(c10::ScalarType type) {
  switch (type) {
#define TPU_CASE(name, mlir, bytes, kind, pjrt, torch) \
  case c10::ScalarType::torch:                         \
    return ir::DType::name;
    TPU_FOR_EACH_DTYPE(TPU_CASE)
#undef TPU_CASE
    default:
      TORCH_CHECK_NOT_IMPLEMENTED(false, "device \"tpu\" does not support the dtype ", type);
  }
}

c10::ScalarType to_scalar_type(ir::DType dtype) {
  constexpr std::array kTypes = {
#define TPU_TYPE(name, mlir, bytes, kind, pjrt, torch) c10::ScalarType::torch,
      TPU_FOR_EACH_DTYPE(TPU_TYPE)
#undef TPU_TYPE
  };
  return kTypes.at(static_cast<size_t>(dtype));
}

ir::Value to_value(const c10::Scalar& number, ir::DType dtype) {
  if (number.isComplex()) {
    const ir::DType part =
        dtype == ir::DType::C128 || dtype == ir::DType::F64 ? ir::DType::F64 : ir::DType::F32;
    const auto value = number.toComplexDouble();
    return convert(complex(ir::scalar(value.real(), part), ir::scalar(value.imag(), part)), dtype);
  }
  if (number.isFloatingPoint()) return ir::scalar(number.toDouble(), dtype);
  if (number.type() != c10::ScalarType::UInt64) return ir::integer_scalar(number.toLong(), dtype);
  return convert(ir::integer_scalar(static_cast<int64_t>(number.toUInt64()), ir::DType::U64),
                 dtype);
}

ir::Value to_checked_value(const c10::Scalar& number, ir::DType dtype) {
  switch (dtype) {
#define TPU_CASE(name, mlir, bytes, kind, pjrt, torch) \
  case ir::DType::name:                                \
    number.to##torch();                                \
    break;
    TPU_FOR_EACH_SCALAR_DTYPE(TPU_CASE)
#undef TPU_CASE
    default:
      break;
  }
  return to_value(number, dtype);
}

namespace {

std::atomic<std::optional<ir::Precision>> chosen_precision;
void (*raise_bad_index)(const std::string&) = nullptr;

}  // namespace

std::optional<ir::Precision> override_precision(std::optional<ir::Precision> precision) {
  return chosen_precision.exchange(precision);
}

ir::Precision matmul_precision() {
  if (const auto chosen = chosen_precision.load()) return *chosen;
  // Both of PyTorch's interfaces for this setting keep the per-backend values up to date.
  const at::Context& context = at::globalContext();
  const auto of = [&](at::Float32Backend backend) {
    return context.float32Precision(backend, at::Float32Op::MATMUL);
  };
  if (of(at::Float32Backend::MKLDNN) == at::Float32Precision::BF16) return ir::Precision::Default;
  return of(at::Float32Backend::CUDA) == at::Float32Precision::TF32 ? ir::Precision::High
                                                                    : ir::Precision::Highest;
}

ir::Precision convolution_precision() {
  if (const auto chosen = chosen_precision.load()) return *chosen;
  if (matmul_precision() == ir::Precision::Default) return ir::Precision::Default;
  const auto chosen =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV);
  return chosen == at::Float32Precision::TF32 ? ir::Precision::High : ir::Precision::Highest;
}

void raise_bad_indices_with(void (*raise)(const std::string&)) { raise_bad_index = raise; }

void throw_to_torch(const Error& error, std::string_view op) {
  const std::string message = op.empty() ? error.what() : str(op, ": ", error.what());
  if (error.kind() == ErrorKind::Index) raise_bad_index(message);
  TORCH_CHECK_NOT_IMPLEMENTED(error.kind() != ErrorKind::NotImplemented, message);
  TORCH_CHECK_WITH(OutOfMemoryError, error.kind() != ErrorKind::OutOfMemory, message);
  TORCH_CHECK(false, message);
}

}  // namespace tpu::device
