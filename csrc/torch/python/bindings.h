#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/Exceptions.h>

#include "torch/tensor/convert.h"

namespace tpu::python {

namespace py = pybind11;

// Lets other threads run while `body` waits, and raises its errors as PyTorch does.
template <class Body>
decltype(auto) without_lock(const Body& body) {
  try {
    const py::gil_scoped_release release;
    return device::translate_errors(body);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
    throw py::error_already_set();
  }
}

template <class Result, class... Arguments>
auto unlocked(Result (*function)(Arguments...)) {
  return [function](Arguments... arguments) {
    return without_lock([&] { return function(arguments...); });
  };
}

void bind_compile(py::module_& module);
void bind_distributed(py::module_& module);
void bind_errors(py::module_& module);
void bind_graphs(py::module_& module);
void bind_kernels(py::module_& module);
void bind_memory(py::module_& module);
void bind_options(py::module_& module);
void bind_planner(py::module_& module);

}  // namespace tpu::python
