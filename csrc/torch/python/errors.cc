// What optimisers, saving and `generate` need of deferred errors.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/python/bindings.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/training.h"

namespace tpu::python {
namespace {

using runtime::DoubtPtr;
using runtime::Runtime;
using runtime::Trial;

// Gathers the doubts of the gradients of some parameters.
struct Gradients {
  void add(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone()) return;
    if (tensor.key_set().has(c10::DispatchKey::Python)) {
      // A wrapper, such as a DTensor, has no storage of its own.
      const py::object wrapper = py::cast(tensor);
      if (!py::hasattr(wrapper, "__tensor_flatten__")) return;
      for (const py::handle name : wrapper.attr("__tensor_flatten__")()[py::int_(0)])
        add_if_tensor(wrapper.attr(name), false);
    } else if (tensor.is_sparse()) {
      add(tensor._values());
    } else if (tensor.layout() == c10::kStrided && tensor.numel() > 0) {
      const DoubtPtr own = runtime::unexpired(device::slot_of(tensor.storage()).doubt());
      if (parts.insert(own).second) doubt = runtime::either(doubt, own);
    }
  }

  void add_if_tensor(py::handle object, bool its_gradient) {
    if (!THPVariable_Check(object.ptr())) return;
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    if (!its_gradient) return add(tensor);
    if (tensor.is_leaf() || tensor.retains_grad()) add(tensor.grad());
  }

  DoubtPtr doubt;
  std::unordered_set<DoubtPtr> parts;
};

// Gives whether the step will be dropped, if it `waits` to learn that.
bool begin_step(const py::list& parameters, bool waits) {
  if (!Runtime::get().started() || Runtime::get().in_bad_fork()) return false;
  Gradients gradients;
  for (const py::handle parameter : parameters) gradients.add_if_tensor(parameter, true);
  const bool is_dropped = waits && without_lock([&] {
                            return stops(gradients.doubt, Runtime::get().errors.reports());
                          });
  device::begin_optimizer_step(gradients.doubt, {gradients.parts.begin(), gradients.parts.end()},
                               waits && !is_dropped);
  return is_dropped;
}

void raise_errors() {
  for (int device = 0; device < device::device_count(); ++device)
    Runtime::get().errors.raise_unreported({device});
}

void raise_bad_index(const std::string& message) {
  const py::gil_scoped_acquire lock;
  py::set_error(py::module_::import("torch_tpu._reports").attr("BadIndexError"), message.c_str());
  throw py::error_already_set();
}

}  // namespace

void bind_errors(py::module_& module) {
  device::raise_bad_indices_with(raise_bad_index);
  module.def("begin_step", begin_step);
  module.def("end_step", device::end_optimizer_step);
  module.def("raise_errors", unlocked(raise_errors));
  module.def("hold_back_errors", runtime::Ledger::hold_back);
  py::class_<Trial, std::shared_ptr<Trial>>(module, "Trial")
      .def(py::init())
      .def("confirm", [](Trial& trial) { trial.state = Trial::State::Confirmed; })
      .def("dismiss", [](Trial& trial) { trial.state = Trial::State::Dismissed; });
  module.def("set_trial",
             [](const std::shared_ptr<Trial>& trial) { runtime::Ledger::set_trial(trial); });
}

}  // namespace tpu::python
