#include "torch/layouts/kernels.h"

#include <ATen/native/Resize.h>

#include <set>

#include "torch/dispatch/call.h"
#include "torch/dispatch/fallback.h"

namespace tpu::device::layouts {
namespace {

using at::Tensor;
using Names = std::set<std::string_view>;

// PyTorch's kernels for these never touch the memory of a tensor: CUDA has the same ones. A name
// stands for all forms of its op.
bool is_portable(std::string_view name, c10::DispatchKey cpu_key) {
  static const Names kSparse{"_coalesced",
                             "_conj_physical",
                             "_dimI",
                             "_dimV",
                             "_indices",
                             "_nnz",
                             "_sparse_broadcast_to",
                             "_sparse_coo_tensor_with_dims",
                             "_sparse_coo_tensor_with_dims_and_tensors",
                             "_to_sparse",
                             "_to_sparse_bsc",
                             "_to_sparse_bsr",
                             "_to_sparse_csc",
                             "_to_sparse_csr",
                             "_values",
                             "abs",
                             "angle",
                             "any",
                             "asin",
                             "asinh",
                             "atan",
                             "atanh",
                             "cat",
                             "ccol_indices",
                             "ceil",
                             "clone",
                             "col_indices",
                             "conj_physical",
                             "copy",
                             "copy_sparse_to_sparse",
                             "crow_indices",
                             "deg2rad",
                             "dense_dim",
                             "div",
                             "empty",
                             "empty_like",
                             "erf",
                             "erfinv",
                             "expm1",
                             "fill",
                             "floor",
                             "floor_divide",
                             "frac",
                             "indices",
                             "is_coalesced",
                             "isinf",
                             "isnan",
                             "isneginf",
                             "isposinf",
                             "log1p",
                             "mul",
                             "nan_to_num",
                             "narrow_copy",
                             "native_norm",
                             "neg",
                             "norm",
                             "normal",
                             "permute",
                             "pow",
                             "rad2deg",
                             "relu",
                             "resize",
                             "resize_as_sparse",
                             "round",
                             "row_indices",
                             "select",
                             "select_copy",
                             "sgn",
                             "sign",
                             "signbit",
                             "sin",
                             "sinh",
                             "sparse_dim",
                             "sparse_resize",
                             "sparse_resize_and_clear",
                             "sqrt",
                             "sub",
                             "sum",
                             "tan",
                             "tanh",
                             "threshold_backward",
                             "trunc",
                             "unsqueeze",
                             "values",
                             "view_as_complex",
                             "view_as_real",
                             "zero",
                             "zeros"};
  static const Names kQuantized{"_empty_affine_quantized",
                                "_empty_per_channel_affine_quantized",
                                "_reshape_alias",
                                "as_strided",
                                "empty",
                                "empty_like",
                                "empty_quantized",
                                "empty_strided",
                                "q_per_channel_axis",
                                "q_per_channel_scales",
                                "q_per_channel_zero_points",
                                "q_scale",
                                "q_zero_point",
                                "qscheme",
                                "set",
                                "squeeze",
                                "unfold",
                                "unsqueeze",
                                "view"};
  if (name.ends_with('_')) name.remove_suffix(1);
  return (cpu_key == c10::DispatchKey::QuantizedCPU ? kQuantized : kSparse).contains(name);
}

class Borrowed final : public c10::OperatorKernel {
 public:
  explicit Borrowed(c10::DispatchKey key) : key_(key) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) {
    op.callBoxedForDispatchKey(key_, *stack);
  }

 private:
  c10::DispatchKey key_;
};

c10::IValue moved(const c10::IValue& x, c10::Device device) {
  if (x.isDevice()) return device;
  if (x.isTensor()) return x.toTensor().defined() ? x.toTensor().to(device) : x;
  if (!x.isList()) return x;
  c10::impl::GenericList list(x.toList().elementType());
  for (const c10::IValue& item : x.toListRef()) list.push_back(moved(item, device));
  return list;
}

}  // namespace

void borrow(torch::Library& aten, const char* overload, c10::DispatchKey cpu_key) {
  aten.impl(overload,
            torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Borrowed>(cpu_key)));
}

void complete(torch::Library& aten, c10::DispatchKey key, c10::DispatchKey cpu_key) {
  constexpr std::string_view kPrefix = "aten::";
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getRegistrationsForDispatchKey(cpu_key)) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with(kPrefix) || op->hasKernelForDispatchKey(key) ||
        name.name == "aten::is_pinned" || name.name == "aten::_pin_memory") {
      continue;
    }
    const std::string overload = c10::toString(name);
    if (is_portable(std::string_view(name.name).substr(kPrefix.size()), cpu_key)) {
      borrow(aten, overload.c_str(), cpu_key);
    } else {
      aten.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  c10::Stack given = torch::jit::pop(*stack, schema.arguments().size()), host;
  const c10::Device device = common_device(given, schema.name().c_str());
  announce_fallback(op);
  for (const c10::IValue& x : given) host.push_back(moved(x, c10::kCPU));
  c10::Stack results = host;
  op.callBoxed(results);
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite() && given[i].isTensor())
      assign(given[i].toTensor(), host[i].toTensor().to(device));
  }
  for (size_t r = 0; r < results.size(); ++r) {
    const c10::AliasInfo* alias = schema.returns()[r].alias_info();
    TORCH_CHECK_NOT_IMPLEMENTED(alias == nullptr || alias->isWrite(), schema.name(),
                                " is a view that device \"tpu\" lacks for this layout");
    size_t i = 0;
    while (alias != nullptr && (schema.arguments().at(i).alias_info() == nullptr ||
                                *schema.arguments()[i].alias_info() != *alias)) {
      ++i;
    }
    stack->push_back(alias != nullptr ? given[i] : moved(results[r], device));
  }
}

Tensor on_host(const char* op, const char* overload, c10::Stack arguments) {
  run_on_host(c10::Dispatcher::singleton().findSchemaOrThrow(op, overload), &arguments);
  return arguments[0].toTensor();
}

void refuse_nested(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, c10::toString(op.operator_name()),
      " involves a nested tensor of the strided layout, which device \"tpu\" does not support. "
      "Make it with layout=torch.jagged");
}

Tensor& assign(Tensor& out, const Tensor& result) {
  TORCH_CHECK(c10::canCast(result.scalar_type(), out.scalar_type()), "result type ",
              result.scalar_type(), " can't be cast to the desired output type ",
              out.scalar_type());
  TORCH_CHECK(out.layout() == result.layout(), "expected out to have the layout ", result.layout(),
              ", but got ", out.layout());
  if (out.layout() == c10::kStrided) {
    at::native::resize_output(out, result.sizes());
  } else if (out.is_sparse()) {
    out.sparse_resize_and_clear_(result.sizes(), result.sparse_dim(), result.dense_dim());
  } else {
    out.resize_as_sparse_(result);
  }
  return out.copy_(result);
}

}  // namespace tpu::device::layouts
