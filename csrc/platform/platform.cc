#include "platform/platform.h"

#include "ir/print.h"
#include "ir/verify.h"
#include "lower/stablehlo/printer.h"

namespace tpu::platform {

pjrt::Options Platform::compiler_flags(const ir::Graph& /*graph*/) const {
  // Excess precision would let fusion skip roundings that PyTorch makes.
  return {{"xla_allow_excess_precision", false}};
}

std::string Platform::to_stablehlo(const ir::Graph& graph, const std::vector<int64_t>& donations,
                                   const lower::Observer& observer) const {
  return lower::print_stablehlo(
      lower::run(passes(), graph, observer), donations,
      capabilities().runs_tpu_kernels ? &ir::Foreign::for_tpu : &ir::Foreign::portable);
}

lower::Observer observe_passes(const diagnostics::Diagnostics& diagnostics,
                               diagnostics::Dump& dump) {
  if (!dump.is_on() && !diagnostics.verifies_passes) return {};
  return [&dump](std::string_view title, const ir::Graph& graph) {
    if (dump.is_on()) dump.add_graph(title, ir::to_text(graph));
    try {
      ir::verify(graph);
    } catch (const Error& error) {
      fail("a graph is invalid ", title, ": ", error.what());
    }
  };
}

}  // namespace tpu::platform
