// What src/torch_tpu/_planner needs of the runtime.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "ir/temporaries.h"
#include "runtime/runtime.h"
#include "torch/python/bindings.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/view.h"

namespace tpu::python {
namespace {

using runtime::DryRun;
using runtime::Runtime;
using Figures = std::map<std::string, double>;

DryRun& dry_run() { return Runtime::get().dry_run; }

// `tensor` must cover its storage.
void make_unknown(const at::Tensor& tensor) {
  runtime::Slot& slot = device::slot_of(tensor.storage());
  slot.set(DryRun::stand_in(Runtime::get().device(slot.device()),
                            device::to_dtype(tensor.scalar_type()), device::stored_shape(tensor)));
}

// The program and resident bytes of each run, the fallbacks and the guesses since the last call.
auto take_log() {
  const DryRun::Log log = dry_run().take_log();
  std::vector<std::pair<int64_t, int64_t>> runs;
  runs.reserve(log.runs.size());
  for (const auto& [program, bytes] : log.runs) runs.emplace_back(program, bytes);
  return std::tuple(runs, log.fallbacks, log.guesses);
}

// What is known without compiling, and the kind and bytes of each collective.
auto describe(int64_t index) {
  const DryRun::Program program = *dry_run().program(index);
  const auto bytes = [](const ir::Value& value) { return static_cast<double>(value.bytes()); };
  Figures figures{{"flops", program.flops}, {"arguments", 0}, {"results", 0}, {"aliased", 0}};
  for (const ir::Value& value : program.graph.parameters) figures["arguments"] += bytes(value);
  for (const ir::Value& value : program.graph.results) figures["results"] += bytes(value);
  for (const int64_t result : program.donations)
    figures["aliased"] += result < 0 ? 0 : bytes(program.graph.results[result]);
  std::vector<std::pair<int, int64_t>> collectives;
  for (const ir::Node* node : ir::topological_order(program.graph)) {
    if (node->op != ir::Op::Collective) continue;
    collectives.emplace_back(static_cast<int>(node->as<ir::Collective>().kind),
                             std::max(ir::Value(node).bytes(), node->operands[0].bytes()));
  }
  return std::pair(figures, collectives);
}

Figures to_figures(const pjrt::Statistics& statistics) {
  return {{"arguments", statistics.argument_bytes}, {"results", statistics.result_bytes},
          {"aliased", statistics.aliased_bytes},    {"temporaries", statistics.temporary_bytes},
          {"code", statistics.code_bytes},          {"all_flops", statistics.flops},
          {"accessed", statistics.accessed_bytes}};
}

Figures compile(int64_t index, const std::string& slice) {
  const DryRun::Program program = *dry_run().program(index);
  return to_figures(Runtime::get().platforms.compiler(slice).compile(
      program.graph, program.donations, program.ranks, program.flags));
}

int64_t estimate(int64_t index) {
  return ir::estimate_temporary_bytes(dry_run().program(index)->graph);
}

std::string text_of(int64_t index) {
  const DryRun::Program program = *dry_run().program(index);
  return Runtime::get().platforms.tpu().to_stablehlo(program.graph, program.donations);
}

Figures compile_text(const std::string& stablehlo, const std::string& slice) {
  return to_figures(Runtime::get().platforms.compiler(slice).compile(stablehlo));
}

}  // namespace

void bind_planner(py::module_& module) {
  module.def("begin_dry_run", unlocked(+[](int64_t ranks) { dry_run().begin(ranks); }));
  module.def("end_dry_run", unlocked(+[] { dry_run().end(); }));
  module.def("in_dry_run", [] { return dry_run().number() != 0; });
  module.def("make_unknown", unlocked(make_unknown));
  module.def("take_dry_run_log", unlocked(take_log));
  module.def("describe_noted", unlocked(describe));
  module.def("compile_noted", unlocked(compile));
  module.def("estimate_noted", unlocked(estimate));
  module.def("noted_stablehlo", unlocked(text_of));
  module.def("compile_stablehlo", unlocked(compile_text));
  module.def("slices", platform::Platforms::slices);
}

}  // namespace tpu::python
