// What backward passes, optimisers, saving and `generate` need of deferred errors.
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/dispatch/recording.h"
#include "torch/python/bindings.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/training.h"

namespace tpu::python {
namespace {

using runtime::DoubtPtr;
using runtime::Runtime;
using runtime::Trial;

// Gathers the doubts of some tensors.
struct Doubts {
  void add(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone()) return;
    const c10::DispatchKeySet keys = tensor.key_set();
    if (keys.has(c10::DispatchKey::FuncTorchGradWrapper) ||
        keys.has(c10::DispatchKey::FuncTorchBatched)) {
      add_if_tensor(py::module_::import("torch._C._functorch").attr("get_unwrapped")(tensor),
                    false);
    } else if (keys.has(c10::DispatchKey::Python)) {
      // A wrapper, such as a DTensor, has no storage of its own.
      const py::object wrapper = py::cast(tensor);
      if (!py::hasattr(wrapper, "__tensor_flatten__")) return;
      const py::tuple flattened = wrapper.attr("__tensor_flatten__")();
      for (const py::handle name : py::list(flattened[0])) add_if_tensor(wrapper.attr(name), false);
    } else if (tensor.is_sparse()) {
      add(tensor._values());
    } else if (!keys.has(c10::DispatchKey::Functionalize) && tensor.has_storage() &&
               device::has_slot(tensor.storage())) {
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
  Doubts gradients;
  for (const py::handle parameter : parameters) gradients.add_if_tensor(parameter, true);
  const bool is_dropped = waits && without_lock([&] {
                            return stops(gradients.doubt, Runtime::get().errors.reports());
                          });
  device::begin_optimizer_step(gradients.doubt, {gradients.parts.begin(), gradients.parts.end()},
                               waits && !is_dropped);
  return is_dropped;
}

// Wraps the function that runs a backward pass, whose first argument is the roots. In Python,
// Dynamo would try to compile the wrapper.
py::cpp_function wrap_backward(const py::function& run, bool has_gpu) {
  return py::cpp_function([=](const py::args& args, const py::kwargs& kwargs) {
    Doubts roots;
    if (!args.empty() && Runtime::get().started() && !Runtime::get().in_bad_fork()) {
      for (const py::handle root : args[0]) roots.add_if_tensor(root, false);
    }
    // A GPU's passes need autograd's threads.
    if (has_gpu && roots.parts.empty()) return run(*args, **kwargs);
    const device::BackwardOnThisThread scope;
    device::BackwardPass::expect(roots.doubt);
    const auto forget = c10::make_scope_exit([] { device::BackwardPass::expect(nullptr); });
    return run(*args, **kwargs);
  });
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
  module.def("wrap_backward", wrap_backward);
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
