// TensorIterator takes a tenth of the host's time for a pointwise op, and a model asks it the same
// few questions again and again.
#include <c10/core/DefaultDtype.h>

#include <bit>

#include "support/hash.h"
#include "torch/dispatch/call.h"

namespace tpu::device {
namespace {

constexpr size_t kLayouts = 512;

struct OutputLayout {
  Hash key;
  at::DimVector sizes, strides;
  c10::ScalarType type;
  ir::DType common;
};

// Adds all that a meta function may ask of an argument. False if that is not known.
bool add_argument(Hash& key, const c10::IValue& argument) {
  if (argument.isTensor()) {
    const c10::TensorImpl& tensor = *argument.unsafeToTensorImpl();
    if (!argument.toTensor().defined()) return false;
    key.add(tensor.dim() << 16 | static_cast<int>(tensor.dtype().toScalarType()) << 8 |
            tensor.is_cpu() << 4 | tensor.is_wrapped_number() << 3);
    for (const int64_t size : tensor.sizes()) key.add(size);
    for (const int64_t stride : tensor.strides()) key.add(stride);
  } else if (argument.isInt()) {
    key.add(1).add(argument.toInt());
  } else if (argument.isDouble()) {
    key.add(2).add(std::bit_cast<uint64_t>(argument.toDouble()));
  } else if (argument.isNone()) {
    key.add(3);
  } else {
    return false;
  }
  return true;
}

// Whether such an op is refused depends on offsets too.
bool reads_its_target(c10::ArrayRef<c10::IValue> arguments) {
  return std::ranges::any_of(arguments.slice(1), [&](const c10::IValue& other) {
    return other.isTensor() && other.toTensor().is_alias_of(arguments[0].toTensor());
  });
}

}  // namespace

ir::DType Call::define_cached_output(ir::DType (*infer)(Call&)) {
  Hash key;
  key.add(reinterpret_cast<uintptr_t>(op_) << 8 |
          static_cast<uint8_t>(c10::get_default_dtype_as_scalartype()));
  const auto add = [&](const c10::IValue& argument) { return add_argument(key, argument); };
  if (form_ == Form::Out || outputs_.size() != 1 || !std::ranges::all_of(arguments_, add) ||
      (form_ == Form::InPlace && reads_its_target(arguments_))) {
    return infer(*this);
  }

  thread_local std::vector<OutputLayout> layouts(kLayouts);
  OutputLayout& layout = layouts[std::hash<Hash>()(key) % kLayouts];
  if (layout.key == key) {
    define_output(0, layout.sizes, layout.strides, layout.type);
    return layout.common;
  }
  const ir::DType common = infer(*this);
  const at::Tensor& result = output();
  layout = {key, at::DimVector(result.sizes()), at::DimVector(result.strides()),
            result.scalar_type(), common};
  return common;
}

}  // namespace tpu::device
