// torch.autocast("tpu") follows CUDA's lists of ops. The kernels are boxed, since one template
// for each op would add a minute to the build.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <span>

#include "torch/device/guard.h"
#include "torch/dispatch/registration.h"

namespace tpu::device {
namespace {

enum class Policy : uint8_t { LowerPrecision, Float32, Float32Result, Widest };

using Arguments = std::span<c10::IValue>;

bool is_eligible(const c10::IValue& argument) {
  return argument.isTensor() && argument.toTensor().defined() &&
         at::autocast::is_eligible(argument.toTensor(), kTpu);
}

void cast(Arguments arguments, c10::ScalarType type) {
  for (c10::IValue& argument : arguments) {
    if (is_eligible(argument)) {
      argument = at::autocast::cached_cast(type, argument.toTensor(), kTpu);
    } else if (argument.isTensorList()) {
      argument = at::autocast::cached_cast(type, at::TensorList(argument.toTensorVector()), kTpu);
    }
  }
}

template <Policy kPolicy>
void autocast(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const Arguments arguments = Arguments(*stack).last(op.schema().arguments().size());
  const c10::ScalarType lower = at::autocast::get_autocast_dtype(kTpu);
  if constexpr (kPolicy == Policy::Float32Result) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value_or(0)];
    if (dtype.isNone() && is_eligible(arguments[0])) dtype = c10::kFloat;
  } else if constexpr (kPolicy == Policy::Widest) {
    const bool any_wider = std::ranges::any_of(arguments, [&](const c10::IValue& argument) {
      return is_eligible(argument) && argument.toTensor().scalar_type() != lower;
    });
    cast(arguments, any_wider ? c10::kFloat : lower);
  } else {
    cast(arguments, kPolicy == Policy::Float32 ? c10::kFloat : lower);
  }
  op.callBoxed(stack);
}

template <Policy kPolicy>
void apply(torch::Library& aten, std::initializer_list<const char*> names) {
  for (const char* name : names)
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<autocast<kPolicy>>());
}

}  // namespace

void register_autocast(torch::Library& aten, torch::Library& all) {
  all.fallback(torch::CppFunction::makeFallthrough());
#define TPU_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
  apply<Policy::LowerPrecision>(aten, {AT_FORALL_LOWER_PRECISION_FP(TPU_NAME)});
  // CUDA has these by way of cuDNN's op.
  apply<Policy::LowerPrecision>(
      aten, {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input", "rnn_tanh.data",
             "rnn_relu.input", "rnn_relu.data"});
  apply<Policy::Float32>(
      aten, {AT_FORALL_FP32(TPU_NAME) "norm.Scalar", "norm.ScalarOpt_dim", "binary_cross_entropy"});
  apply<Policy::Float32Result>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(TPU_NAME)});
  apply<Policy::Widest>(aten, {AT_FORALL_PROMOTE(TPU_NAME)});
#undef TPU_NAME
}

}  // namespace tpu::device
