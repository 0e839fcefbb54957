#include "torch/dispatch/call.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty_like.h>

#include "ir/build/builder.h"
#include "torch/device/guard.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> arguments, const Visit& visit) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      if (argument.toTensor().defined()) visit(argument.toTensor(), false);
    } else if (argument.isList()) {
      const bool indices = argument.isOptionalTensorList();
      for (const c10::IValue& item : argument.toListRef()) {
        if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor(), indices);
      }
    }
  }
}

[[noreturn]] void reject_devices(const char* op, c10::Device expected, c10::Device found) {
  TORCH_CHECK(false, op,
              ": Expected all tensors to be on the same device, but found at least two devices, ",
              expected, " and ", found, "!");
}

}  // namespace

c10::Device common_device(c10::ArrayRef<c10::IValue> arguments, const char* op) {
  std::optional<c10::Device> common, stray;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, bool is_index) {
    if (tensor.is_privateuseone() && !common) common = tensor.device();
    if (tensor.device() != common && !(tensor.is_cpu() && (is_index || tensor.dim() == 0)))
      stray = tensor.device();
  });
  if (!common) {
    const auto* named = std::ranges::find_if(arguments, &c10::IValue::isDevice);
    common = {kTpu, named == arguments.end() ? current_device()
                                             : resolve_device(named->toDevice().index())};
  }
  if (stray) reject_devices(op, *common, *stray);
  return *common;
}

Call::Call(const char* op, Form form, c10::ArrayRef<c10::IValue> arguments, size_t result_count)
    : op_(op),
      form_(form),
      arguments_(arguments),
      device_(common_device(arguments, op)),
      outputs_(result_count) {
  for (size_t i = 0; form != Form::Functional && i < result_count; ++i) {
    if (output(i).device() != device_) reject_devices(op, device_, output(i).device());
  }
}

const at::Tensor& Call::output(size_t index) const {
  if (form_ == Form::Functional) return outputs_[index].fresh;
  return arguments_[form_ == Form::InPlace ? 0 : arguments_.size() - outputs_.size() + index]
      .toTensor();
}

ir::DType Call::dtype(size_t index) const { return to_dtype(output(index).scalar_type()); }

void Call::define_output(size_t index, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         c10::ScalarType type) {
  outputs_[index].defined = true;
  if (form_ == Form::Functional) {
    outputs_[index].fresh = strides.empty() ? empty(sizes, type, device())
                                            : empty_strided(sizes, strides, type, device());
    return;
  }
  const at::Tensor& given = output(index);
  TORCH_CHECK(given.scalar_type() == type, op_, ": Expected out tensor to have dtype ",
              c10::scalarTypeToTypeMeta(type), ", but got ", given.dtype(), " instead");
  if (form_ == Form::InPlace) {
    TORCH_CHECK(given.sizes() == sizes, op_, ": output with shape ", given.sizes(),
                " doesn't match the broadcast shape ", sizes);
    return;
  }
  at::assert_no_internal_overlap(given);
  if (at::native::resize_output(given, sizes) && !strides.empty())
    given.as_strided_(sizes, strides);
}

void Call::define_output(size_t index, c10::IntArrayRef sizes, c10::MemoryFormat format,
                         c10::ScalarType type) {
  std::vector<int64_t> strides;
  if (format == c10::MemoryFormat::ChannelsLast && sizes.size() == 4) {
    strides = c10::get_channels_last_strides_2d(sizes);
  } else if (format == c10::MemoryFormat::ChannelsLast3d && sizes.size() == 5) {
    strides = c10::get_channels_last_strides_3d(sizes);
  }
  define_output(index, sizes, strides, type);
}

void Call::define_output_like(const at::Tensor& model) {
  const at::Tensor dense = model.is_non_overlapping_and_dense() ? model : at::empty_like(model);
  define_output(0, dense.sizes(), dense.strides(), dense.scalar_type());
}

bool Call::outputs_are_empty() const {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (output(i).numel() > 0) return false;
  }
  return true;
}

ir::Value Call::value(size_t index) const {
  const c10::IValue& given = arguments_[index];
  if (given.isNone() || (given.isTensor() && !given.toTensor().defined())) return {};
  if (!promotion_) return read(given.toTensor());
  // A number keeps its precision: it is not rounded to a narrow dtype on the way.
  if (!given.isTensor()) return to_value(given.toScalar(), promotion_->compute);
  const at::Tensor& tensor = given.toTensor();
  if (tensor.is_cpu() || promotion_->common == promotion_->compute)
    return read(tensor, promotion_->compute);
  return convert(read(tensor, promotion_->common), promotion_->compute);
}

void Call::finish(const ir::Values& values) {
  TORCH_INTERNAL_ASSERT(values.size() == static_cast<int64_t>(outputs_.size()), op_);
  for (int64_t i = 0; i < values.size(); ++i) {
    ir::Value value = values[i];
    if (!value) continue;
    if (!outputs_[i].defined)
      define_output(i, to_sizes(value.shape()), {}, to_scalar_type(value.dtype()));
    if (promotion_ && value.dtype() == promotion_->compute && value.dtype() != promotion_->common)
      value = convert(value, promotion_->common);
    // So that lowerings need not care for keepdim, or for tensors of rank 0.
    if (!std::ranges::equal(value.shape(), output(i).sizes()) && value.numel() == output(i).numel())
      value = reshape(value, to_dims(output(i).sizes()));
    write(output(i), value);
  }
}

void Call::finish(const at::Tensor& result) {
  if (form_ == Form::Functional && !outputs_[0].defined) {
    outputs_[0].fresh = result;
  } else {
    finish(ir::Values{read(result)});
  }
}

void Call::finish(Returns returns) {
  if (form_ != Form::Out) {
    returns_ = std::move(returns);
    return;
  }
  ir::Values values;
  for (const c10::IValue& result : returns)
    values.push_back(result.toTensor().defined() ? read(result.toTensor()) : ir::Value());
  finish(values);
}

Call::Returns Call::take_returns() {
  if (!returns_.empty()) return std::move(returns_);
  Returns returns;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    form_ == Form::Functional ? returns.emplace_back(std::move(outputs_[i].fresh))
                              : returns.emplace_back(output(i));
  }
  return returns;
}

}  // namespace tpu::device
