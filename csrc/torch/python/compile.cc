// What the backend of torch.compile needs.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ir/build/builder.h"
#include "torch/compile/compiled_graph.h"
#include "torch/python/bindings.h"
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

py::list call(device::CompiledGraph& graph, const py::list& inputs, const py::function& body) {
  Operands operands = from_python(inputs);
  return to_python(without_lock([&] { return graph.call(std::move(operands), as_body(body)); }));
}

std::string export_stablehlo(const py::list& inputs, const py::function& body) {
  const Operands operands = from_python(inputs);
  return without_lock([&] { return device::export_stablehlo(operands, as_body(body)); });
}

at::Tensor after(const at::Tensor& x, const at::Tensor& anchor) {
  return without_lock([&] {
    return device::to_tensor(ir::after(device::read(x), device::read(anchor)), x.device().index());
  });
}

}  // namespace

void bind_compile(py::module_& module) {
  py::class_<device::CompiledGraph>(module, "CompiledGraph")
      .def(py::init<std::vector<bool>, pjrt::Options>())
      .def("call", call);
  module.def("export_stablehlo", export_stablehlo);
  module.def("after", after);
}

}  // namespace tpu::python
