// The c10d backend, and what brings up a host.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "platform/tpu/libtpu_variables.h"
#include "runtime/collective.h"
#include "runtime/runtime.h"
#include "torch/c10d/backend.h"
#include "torch/python/bindings.h"

namespace tpu::python {
namespace {

using Variables = std::map<std::string, std::string>;

std::vector<std::pair<std::string, std::string>> find_chips(const std::string& pci_devices,
                                                            const std::string& root) {
  std::vector<std::pair<std::string, std::string>> chips;
  for (const platform::Chip& chip : platform::given_chips(platform::find_chips(pci_devices), root))
    chips.emplace_back(chip.generation, chip.node);
  return chips;
}

void require_free(const std::string& pci_devices, const std::string& processes) {
  platform::require_free(platform::find_chips(pci_devices), processes);
}

// `hosts` names each rank's, as the ranks would tell one another; or is empty.
Variables libtpu_variables(const std::string& pci_devices, const Variables& given,
                           const std::vector<std::string>& hosts) {
  const platform::Environment environment = [&](const char* name) {
    return given.contains(name) ? std::optional(given.at(name)) : std::nullopt;
  };
  const auto placement = hosts.empty()
                             ? platform::Placement::of(environment)
                             : platform::Placement::of(std::stoi(given.at("RANK")), hosts);
  return placement ? platform::libtpu_variables(*placement, platform::find_chips(pci_devices),
                                                environment)
                   : platform::libtpu_variables(platform::find_chips(pci_devices), environment);
}

}  // namespace

void bind_distributed(py::module_& module) {
  module.def("create_backend", unlocked(distributed::create_backend));
  module.def("is_rank", [] { return runtime::Runtime::get().numbering.indices().own >= 0; });
  module.def("enter_fusion", [] { ++runtime::Runtime::get().fusion_regions; });
  module.def("leave_fusion", [] { --runtime::Runtime::get().fusion_regions; });
  module.def("in_fusion", [] { return runtime::Runtime::get().fusion_regions > 0; });
  module.def("may_capture_collectives", unlocked(runtime::may_capture_collectives));
  module.def("find_chips", find_chips, py::arg("pci_devices") = "/sys/bus/pci/devices",
             py::arg("root") = "/");
  module.def("require_free", unlocked(require_free));
  module.def("libtpu_variables", unlocked(libtpu_variables));
}

}  // namespace tpu::python
