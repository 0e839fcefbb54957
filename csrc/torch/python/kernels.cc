// What the ops that are defined in Python record: Pallas kernels, kinds of attention, and packed
// products.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "ir/build/builder.h"
#include "ir/build/packed_matmul.h"
#include "ir/build/paged_attention.h"
#include "runtime/runtime.h"
#include "torch/dispatch/call.h"
#include "torch/dispatch/recording.h"
#include "torch/ops/common.h"
#include "torch/ops/recurrent.h"
#include "torch/python/bindings.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/view.h"

namespace tpu::python {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Types = std::vector<std::pair<c10::ScalarType, std::vector<int64_t>>>;

Tensors record(const char* name, const Tensors& inputs,
               const std::function<ir::Values(const ir::Values&)>& build) {
  const c10::DeviceIndex index = device::common_device({c10::IValue(inputs)}, name).index();
  const device::Operation operation(name, index);
  ir::Values operands;
  for (const Tensor& input : inputs)
    operands.push_back(input.defined() ? device::read(input) : ir::Value());
  Tensors outputs;
  for (const ir::Value& result : build(operands))
    outputs.push_back(device::to_tensor(result, index));
  operands = {};
  device::finish_op(index, static_cast<uint32_t>(Hash().add(name).word()));
  return outputs;
}

Tensors call_foreign(const std::shared_ptr<ir::Foreign>& function, const Tensors& inputs,
                     const Types& outputs, const std::vector<std::vector<int64_t>>& own_sizes,
                     const std::vector<int64_t>& donated) {
  std::vector<ir::Type> types;
  for (const auto& [type, sizes] : outputs)
    types.push_back({device::to_dtype(type), device::to_dims(sizes)});
  std::vector<ir::Dims> own_shapes;
  own_shapes.reserve(own_sizes.size());
  for (const auto& sizes : own_sizes) own_shapes.push_back(device::to_dims(sizes));
  return record("a JAX function", inputs, [&](const ir::Values& operands) {
    // Once nothing else holds its buffer, the program may reuse it.
    for (const int64_t i : donated) {
      if (!inputs.at(i).is_privateuseone() || !device::covers_storage(inputs[i])) continue;
      device::slot_of(inputs[i].storage())
          .spoil(std::make_exception_ptr(Error(ErrorKind::Runtime,
                                               "this tensor was donated to a kernel "
                                               "(donate_argnums), so it has no values any more")));
    }
    return ir::call(function, operands, types, own_shapes);
  });
}

// `inputs` are the query, key and value; then any segments of the queries and of the keys; and for
// the gradients the output, its log-sum-exp and its gradient.
Tensors attend(const Tensors& inputs, bool has_segments, double scale,
               std::optional<int64_t> behind, std::optional<int64_t> ahead) {
  return record("splash_sdpa", inputs, [&](const ir::Values& in) -> ir::Values {
    constexpr int64_t kUnlimited = ir::Attention::kUnlimited;
    ir::Attention attention{.query = in[0],
                            .key = in[1],
                            .value = in[2],
                            .scale = ir::scalar(scale, wide(in[0].dtype())),
                            .behind = std::min(behind.value_or(kUnlimited), kUnlimited),
                            .ahead = std::min(ahead.value_or(kUnlimited), kUnlimited),
                            .precision = ops::matmul_precision()};
    if (has_segments) {
      attention.query_segments = ir::convert(in[3], ir::DType::S32);
      attention.key_segments = ir::convert(in[4], ir::DType::S32);
    }
    const int64_t next = has_segments ? 5 : 3;
    if (in.size() == next) return attention.build();
    attention.output = in[next];
    attention.log_sum_exp = in[next + 1];
    attention.output_grad = in[next + 2];
    return attention.build();
  });
}

using Optional = std::optional<Tensor>;

Tensor attend_to_pages(const Tensor& query, const Tensor& pages, const Tensor& table,
                       const Tensor& ends, const Tensor& lengths, const Optional& sinks,
                       double scale, std::optional<int64_t> window,
                       std::optional<double> soft_cap) {
  const Tensors inputs{query, pages, table, ends, lengths, sinks.value_or(Tensor())};
  return record("paged_attention", inputs, [&](const ir::Values& in) -> ir::Values {
    constexpr int64_t kUnlimited = ir::PagedAttention::kUnlimited;
    const ir::DType dtype = wide(in[0].dtype());
    return {ir::PagedAttention{.query = in[0],
                               .pages = in[1],
                               .table = in[2],
                               .ends = in[3],
                               .lengths = in[4],
                               .scale = ir::scalar(scale, dtype),
                               .soft_cap = soft_cap ? ir::scalar(*soft_cap, dtype) : ir::Value(),
                               .sinks = in[5],
                               .window = std::min(window.value_or(kUnlimited), kUnlimited),
                               .precision = ops::matmul_precision()}
                .build()};
  })[0];
}

Tensor write_pages(const Tensor& pages, const Tensor& key, const Tensor& value,
                   const Tensor& slots) {
  return record("paged_attention", {pages, key, value, slots}, [](const ir::Values& in) {
    return ir::Values{ir::write_pages(in[0], in[1], in[2], in[3])};
  })[0];
}

// The bits, the group, the rows of a block, whether the first code is the high one, and the book.
using Format = std::tuple<int64_t, int64_t, int64_t, bool, std::vector<float>>;

ir::PackedWeights packed_weights(const ir::Values& in, const Format& format) {
  const auto& [bits, group, block_rows, high_first, code_book] = format;
  return {in[0], in[1], in[2], code_book, bits, group, block_rows, high_first};
}

Tensor multiply_packed(const Tensor& x, const Optional& sizes, const Tensor& codes,
                       const Tensor& scales, const Optional& offsets, const Format& format,
                       c10::ScalarType type) {
  // Libraries keep these flat, or as wider integers.
  for (const Tensor& stored : {codes, scales}) {
    if (stored.is_privateuseone()) device::store_as(stored);
  }
  const Tensors inputs{codes, scales, offsets.value_or(Tensor()), x, sizes.value_or(Tensor())};
  return record("a quantised product", inputs, [&](const ir::Values& in) {
    const ir::PackedMatmul product{in[3], packed_weights(in, format), in[4],
                                   ops::matmul_precision()};
    return ir::Values{ir::convert(product.build(), device::to_dtype(type))};
  })[0];
}

Tensor unpack(const Tensor& codes, const Tensor& scales, const Optional& offsets,
              const Format& format, c10::ScalarType type) {
  const Tensors inputs{codes, scales, offsets.value_or(Tensor())};
  return record("dequantising", inputs, [&](const ir::Values& in) {
    return ir::Values{packed_weights(in, format).unpack(device::to_dtype(type))};
  })[0];
}

// The cell, and whether it has biases, projects and is bidirectional.
using LayerForm = std::tuple<int, bool, bool, bool>;

ops::RecurrentLayer layer_of(const LayerForm& form) {
  const auto& [cell, has_biases, projects, bidirectional] = form;
  return {static_cast<ops::Cell>(cell), has_biases, projects, bidirectional};
}

Tensors run_layer(const LayerForm& form, const Tensors& operands, bool saves) {
  return record("a recurrent layer", operands,
                [&](const ir::Values& in) { return layer_of(form).forward(in, {}, saves); });
}

// `all` are the operands, the tapes, and the gradients of the output and of the final states.
Tensors layer_gradients(const LayerForm& form, const Tensors& all) {
  return record("a recurrent layer", all, [&](const ir::Values& in) {
    const ops::RecurrentLayer layer = layer_of(form);
    const int64_t grads = in.size() - 1 - layer.state_count();
    const int64_t tapes = grads - layer.direction_count();
    return layer.backward(in.slice(0, tapes), {}, in.slice(tapes, grads),
                          in.slice(grads, in.size()));
  });
}

platform::Verifier& verifier() { return runtime::Runtime::get().platforms.verifier; }

}  // namespace

void bind_kernels(py::module_& module) {
  py::class_<ir::Foreign, std::shared_ptr<ir::Foreign>>(module, "Foreign")
      .def(py::init<int64_t, std::string, std::string, double, int64_t>());
  module.def("call_foreign", unlocked(call_foreign));
  module.def("runs_tpu_kernels", unlocked(+[] {
               return runtime::Runtime::get().backend().platform->capabilities().runs_tpu_kernels;
             }));
  module.def("is_host", unlocked(+[] {
               return runtime::Runtime::get().backend().platform->capabilities().is_host;
             }));
  module.def("attend", unlocked(attend));
  module.def("attend_to_pages", unlocked(attend_to_pages));
  module.def("write_pages", unlocked(write_pages));
  module.def("multiply_packed", unlocked(multiply_packed));
  module.def("run_layer", unlocked(run_layer));
  module.def("layer_gradients", unlocked(layer_gradients));
  module.def("unpack", unlocked(unpack));
  module.def("set_pallas_mode", [](int mode) {
    runtime::Runtime::get().platforms.pallas().set_mode(
        static_cast<platform::PallasKernels::Mode>(mode));
  });
  module.def("take_verified_temporary_bytes",
             [] { return verifier().take_most_temporary_bytes(); });
  module.def("keep_tpu_texts", [](bool is_on) { verifier().keep_tpu_texts(is_on); });
  module.def("take_tpu_texts", unlocked(+[] { return verifier().take_tpu_texts(); }));
}

}  // namespace tpu::python
