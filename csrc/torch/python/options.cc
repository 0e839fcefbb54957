// What users choose for a part of their program.
#include <pybind11/stl.h>

#include "runtime/runtime.h"
#include "torch/python/bindings.h"
#include "torch/tensor/scope.h"

namespace tpu::python {

void bind_options(py::module_& module) {
  module.def("set_compiler_flags", [](pjrt::Options flags) {
    runtime::Runtime::get().set_compiler_flags(std::move(flags));
  });
  // A negative number stands for none.
  module.def("override_precision", [](int number) {
    const auto previous = device::override_precision(
        number < 0 ? std::nullopt : std::optional(static_cast<ir::Precision>(number)));
    return previous ? static_cast<int>(*previous) : -1;
  });
  module.def("exchange_scope", device::exchange_scope);
  module.def("profile_options",
             [](int host, int device, int python, const pjrt::Options& advanced) {
               return py::bytes(pjrt::Profiler::options(host, device, python, advanced));
             });
}

}  // namespace tpu::python
