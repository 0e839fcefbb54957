// What captured graphs and the replayed steps of `generate` need.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/graphs/graph.h"
#include "torch/graphs/step.h"
#include "torch/python/bindings.h"

namespace tpu::python {
namespace {

using device::Graph;
using device::Step;
using device::Tape;

template <class Class, class Result, class... Arguments>
auto method(Result (Class::*function)(Arguments...)) {
  return [function](Class& self, Arguments... arguments) {
    return without_lock([&] { return (self.*function)(arguments...); });
  };
}

template <class Class, class Result, class... Arguments>
auto method(Result (Class::*function)(Arguments...) const) {
  return [function](const Class& self, Arguments... arguments) {
    return without_lock([&] { return (self.*function)(arguments...); });
  };
}

std::string find_place() {
  const py::gil_scoped_acquire lock;
  return py::module_::import("torch_tpu._reports").attr("current_place")().cast<std::string>();
}

std::unique_ptr<Step> end_step(const Step::Tensors& inputs, const Step::Tensors& outputs,
                               const ir::Numbers& state) {
  return std::make_unique<Step>(inputs, outputs, state);
}

}  // namespace

void bind_graphs(py::module_& module) {
  Tape::find_places_with(find_place);
  device::register_graphs();
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def("begin", method(&Graph::begin))
      .def("end", method(&Graph::end))
      .def("instantiate", method(&Graph::instantiate))
      .def("replay", method(&Graph::replay))
      .def("reset", method(&Graph::reset))
      .def("pool", method(&Graph::pool))
      .def("dump", method(&Graph::dump));
  module.def("new_pool", Graph::new_pool);
  module.def("is_capturing", [] {
    return Tape::current() != nullptr && Tape::current()->purpose == Tape::Purpose::Graph;
  });

  py::class_<Step>(module, "Step")
      .def_static("may_begin",
                  [] {
                    const runtime::Executor& executor = runtime::Executor::current();
                    return executor.runs_what_is_recorded && !executor.is_dry;
                  })
      .def_static("begin", unlocked(+[] { Tape::begin(Tape::Purpose::Step); }))
      .def_static("is_all_ones", Step::is_all_ones)
      .def_static("abandon", unlocked(Step::abandon))
      .def_static("end", unlocked(end_step))
      .def("obstacle", &Step::obstacle)
      .def("learn", &Step::learn)
      .def("distance_to", &Step::distance_to)
      .def("replay", method(&Step::replay));
}

}  // namespace tpu::python
