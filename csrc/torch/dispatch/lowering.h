// The four ways to define an op. Each takes the name of an ATen overload and a function of its
// arguments, and serves the in-place and out= forms too.
//
// The function may begin with a `Call&`, and may leave out arguments at the end. It takes a tensor
// as a `Value` (null if optional and missing), or as a `const Tensor&` to read it itself. It
// returns a `Value`, several `Values`, a `Tensor` made by other ops, `Call::Returns` or nothing.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/core/IListRef.h>

#include "torch/dispatch/call.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace detail {

// Keeps a list alive for as long as the call that views it.
template <class List>
struct Held {
  std::optional<at::DimVector> items;
  operator List() const {  // NOLINT(google-explicit-constructor)
    return items ? List(c10::IntArrayRef(*items)) : List();
  }
};

template <class T>
decltype(auto) unpack(const Call& call, size_t index) {
  const c10::IValue& argument = call.argument(index);
  if constexpr (std::same_as<T, ir::Value>) {
    return call.value(index);
  } else if constexpr (std::same_as<T, at::Tensor>) {
    return argument.toTensor();
  } else if constexpr (std::same_as<T, at::OptionalTensorRef>) {
    return argument.isNone() || !argument.toTensor().defined() ? T() : T(argument.toTensor());
  } else if constexpr (std::same_as<T, at::OptionalScalarRef>) {
    struct HeldScalar {
      std::optional<c10::Scalar> number;
      operator T() const {  // NOLINT(google-explicit-constructor)
        return number ? T(*number) : T();
      }
    };
    return HeldScalar{argument.toOptional<c10::Scalar>()};
  } else if constexpr (std::same_as<T, c10::IntArrayRef> ||
                       std::same_as<T, at::OptionalIntArrayRef>) {
    return argument.isNone() ? Held<T>() : Held<T>{argument.toDimVector()};
  } else if constexpr (std::same_as<T, at::ITensorListRef> || std::same_as<T, at::TensorList>) {
    return argument.toTensorVector();
  } else if constexpr (std::same_as<T, c10::IValue>) {
    return argument;
  } else {
    return argument.to<T>();
  }
}

template <class... Arguments, class Function>
decltype(auto) apply(const Function& function, const Call& call) {
  return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    return function(unpack<std::remove_cvref_t<Arguments>>(call, kIndices)...);
  }(std::index_sequence_for<Arguments...>());
}

template <class Result, class... Arguments>
Result invoke(Result (*function)(Arguments...), Call& call) {
  return apply<Arguments...>(function, call);
}

template <class Result, class... Arguments>
Result invoke(Result (*function)(Call&, Arguments...), Call& call) {
  return apply<Arguments...>(
      [&](auto&&... arguments) {
        return function(call, std::forward<decltype(arguments)>(arguments)...);
      },
      call);
}

// Templated on the signature alone, so that ops of one shape share their code.
template <class Result, class... Arguments>
void run(Result (*function)(Arguments...), Call& call) {
  if constexpr (std::is_void_v<Result>) {
    invoke(function, call);
  } else if constexpr (std::same_as<Result, ir::Value>) {
    call.finish(ir::Values{invoke(function, call)});
  } else {
    call.finish(invoke(function, call));
  }
}

template <class Meta, class SetOutput = decltype(&at::impl::MetaBase::set_output_strided)>
class MetaFunction;

// PyTorch's own meta function of an op, which checks the arguments and defines the outputs. Older
// versions of torch pass names for the axes too.
template <class Meta, class... Names>
class MetaFunction<Meta, void (at::impl::MetaBase::*)(int64_t, c10::IntArrayRef, c10::IntArrayRef,
                                                      c10::TensorOptions, Names...)>
    final : public Meta {
 public:
  explicit MetaFunction(Call& call) : call_(call) { call_meta(&Meta::meta); }

  const at::Tensor& maybe_get_output(int64_t index) override { return call_.output(index); }
  void set_output_strided(int64_t index, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                          c10::TensorOptions options, Names... names) override {
    set_output_raw_strided(index, sizes, strides, options, names...);
  }
  void set_output_raw_strided(int64_t index, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                              c10::TensorOptions options,
                              [[maybe_unused]] Names... names) override {
    const c10::ScalarType type = options.dtype().toScalarType();
    if (const auto format = options.memory_format_opt(); format && strides.empty()) {
      call_.define_output(index, sizes, *format, type);
    } else {
      call_.define_output(index, sizes, strides, type);
    }
    if constexpr (std::derived_from<Meta, at::TensorIteratorBase>) {
      Meta::set_output_raw_strided(index, sizes, strides, options, names...);
    }
  }

 private:
  template <class Result, class Owner, class... Arguments>
  void call_meta(Result (Owner::*meta)(Arguments...)) {
    apply<Arguments...>([&](auto&&... arguments) { (this->*meta)(arguments...); }, call_);
  }

  Call& call_;
};

template <class Meta>
void infer_outputs(Call& call) {
  const MetaFunction<Meta> meta(call);
}

template <class Meta, bool kWiden>
void infer_pointwise(Call& call) {
  const ir::DType common = call.define_cached_output(
      [](Call& same) { return to_dtype(MetaFunction<Meta>(same).common_dtype()); });
  call.promote(common, kWiden ? ir::wide(common) : common);
}

template <class Function>
void define_with_meta(const char* overload, void (*infer)(Call&), Function* function) {
  define(overload, [infer, function](Call& call) {
    if (infer != nullptr) infer(call);
    if (infer == nullptr || !call.outputs_are_empty()) run(function, call);
  });
}

}  // namespace detail

// The function checks the arguments itself, and outputs take after its results.
template <class Function>
void lower(const char* overload, Function function) {
  detail::define_with_meta(overload, nullptr, +function);
}

// `Meta` gives the errors, and the sizes, strides and dtypes of the outputs.
template <class Meta, class Function>
void structured(const char* overload, Function function) {
  detail::define_with_meta(overload, detail::infer_outputs<Meta>, +function);
}

// Moreover, tensors and numbers taken as a `Value` arrive in their common dtype.
template <class Meta, class Function>
void pointwise(const char* overload, Function function) {
  detail::define_with_meta(overload, detail::infer_pointwise<Meta, false>, +function);
}

// Moreover, narrow floats arrive as float32, and the result is rounded once.
template <class Meta, class Function>
void arithmetic(const char* overload, Function function) {
  detail::define_with_meta(overload, detail::infer_pointwise<Meta, true>, +function);
}

}  // namespace tpu::device
