// What the backend of torch.compile needs.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ir/build/builder.h"
#include "runtime/runtime.h"
#include "torch/compile/compiled_graph.h"
#include "torch/compile/control_flow.h"
#include "torch/compile/export.h"
#include "torch/python/bindings.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/view.h"

namespace tpu::python {
namespace {

using device::Operands;

Operands from_python(const py::sequence& items) {
  Operands operands;
  operands.reserve(items.size());
  for (const py::handle item : items) {
    if (THPVariable_Check(item.ptr())) {
      operands.emplace_back(THPVariable_Unpack(item.ptr()));
    } else if (PyBool_Check(item.ptr())) {
      operands.emplace_back(item.cast<bool>());
    } else if (PyFloat_Check(item.ptr())) {
      operands.emplace_back(item.cast<double>());
    } else {
      item.is_none() ? operands.emplace_back() : operands.emplace_back(item.cast<int64_t>());
    }
  }
  return operands;
}

py::list to_python(const Operands& operands) {
  py::list items;
  for (const c10::IValue& x : operands) {
    if (x.isTensor()) {
      items.append(py::reinterpret_steal<py::object>(THPVariable_Wrap(x.toTensor())));
    } else {
      items.append(x.isNone()     ? py::none()
                   : x.isBool()   ? py::cast(x.toBool())
                   : x.isDouble() ? py::cast(x.toDouble())
                                  : py::cast(x.toInt()));
    }
  }
  return items;
}

device::Body as_body(const py::function& function) {
  return [&function](const Operands& inputs) {
    const py::gil_scoped_acquire lock;
    return from_python(function(to_python(inputs)));
  };
}

py::object call(device::CompiledGraph& graph, const py::list& inputs, const py::function& body) {
  Operands operands = from_python(inputs);
  const auto results = without_lock([&] { return graph.call(std::move(operands), as_body(body)); });
  return results ? py::object(to_python(*results)) : py::none();
}

std::string export_stablehlo(const py::list& inputs, const py::function& body) {
  const Operands operands = from_python(inputs);
  return without_lock([&] { return device::export_stablehlo(operands, as_body(body)); });
}

at::Tensor after(const at::Tensor& x, const at::Tensor& anchor) {
  return without_lock([&] {
    const device::Operation operation("a recomputation", x.device().index());
    return device::to_tensor(ir::after(device::read(x), device::read(anchor)), x.device().index());
  });
}

py::list record_branch(const at::Tensor& condition, const py::function& if_true,
                       const py::function& if_false, const py::sequence& inputs) {
  const Operands operands = from_python(inputs);
  return to_python(without_lock([&] {
    return device::record_branch(condition, as_body(if_true), as_body(if_false), operands);
  }));
}

py::list record_while_loop(const py::function& condition, const py::function& body,
                           const py::sequence& initial, const py::sequence& others) {
  const Operands first = from_python(initial), fixed = from_python(others);
  return to_python(without_lock(
      [&] { return device::record_while_loop(as_body(condition), as_body(body), first, fixed); }));
}

py::list record_scan(const py::function& body, const py::sequence& initial,
                     const py::sequence& rows, const py::sequence& others) {
  const Operands first = from_python(initial), tables = from_python(rows),
                 fixed = from_python(others);
  return to_python(
      without_lock([&] { return device::record_scan(as_body(body), first, tables, fixed); }));
}

}  // namespace

void bind_compile(py::module_& module) {
  py::class_<device::CompiledGraph>(module, "CompiledGraph")
      .def(py::init<std::vector<bool>, pjrt::Options>())
      .def("call", call);
  module.def("export_stablehlo", export_stablehlo);
  module.def("after", after);
  module.def("join_small_graphs", [](bool join) { device::small_graphs_join = join; });
  module.def("count_fallback", [] { ++runtime::Runtime::get().diagnostics.metrics.cpu_fallbacks; });
  module.def("record_branch", record_branch);
  module.def("record_while_loop", record_while_loop);
  module.def("record_scan", record_scan);
}

}  // namespace tpu::python
