#include "platform/tpu/slices.h"

#include <ranges>

#include "platform/tpu/chips.h"
#include "support/error.h"

namespace tpu::platform {
namespace {

constexpr std::array kSlices = {
    Slice{.name = "v4-8", .topology = "v4:2x2x1", .megacore = true},
    Slice{.name = "v5e-1", .topology = "v5e:1x1", .devices = 1},
    Slice{.name = "v5e-4", .topology = "v5e:2x2"},
    Slice{.name = "v5e-8", .topology = "v5e:2x4", .devices = 8},
    Slice{.name = "v5e-16", .topology = "v5e:4x4", .devices = 16},
    Slice{.name = "v5p-8", .topology = "v5p:2x2x1", .megacore = true},
    Slice{.name = "v5p-16", .topology = "v5p:2x2x2", .devices = 8, .megacore = true},
    Slice{.name = "v5p-32", .topology = "v5p:2x2x4", .devices = 16, .megacore = true},
    Slice{.name = "v6e-1", .topology = "v6e:1x1", .devices = 1},
    Slice{.name = "v6e-4", .topology = "v6e:2x2"},
    Slice{.name = "v6e-8", .topology = "v6e:2x4", .devices = 8},
    Slice{.name = "v6e-16", .topology = "v6e:4x4", .devices = 16},
    Slice{.name = "v6e-32", .topology = "v6e:4x8", .devices = 32},
    Slice{.name = "v6e-64", .topology = "v6e:8x8", .devices = 64},
    Slice{.name = "tpu7x-8", .topology = "tpu7x:2x2x1", .devices = 8},
};

}  // namespace

std::span<const Slice> Slice::all() { return kSlices; }

const Slice& Slice::find(const std::string& name) {
  for (const Slice& slice : kSlices) {
    if (name == slice.name || name == slice.topology) return slice;
  }
  fail("TORCH_TPU_VERIFY is \"", name, "\"; set it to h100, or one of ",
       join(kSlices | std::views::transform(&Slice::name)));
}

pjrt::Topology Slice::describe(const std::string& libtpu) const {
  if (host_chips().empty()) {
    // These stand in for the metadata server, and keep libtpu from locking or logging.
    isolate_libtpu();
    setenv("TPU_ACCELERATOR_TYPE", "v6e-1", /*replace=*/0);
    setenv("TPU_WORKER_HOSTNAMES", "localhost", /*replace=*/0);
    setenv("TPU_WORKER_ID", "0", /*replace=*/0);
    setenv("ALLOW_MULTIPLE_LIBTPU_LOAD", "1", /*replace=*/0);
    setenv("TPU_LOG_DIR", "disabled", /*replace=*/0);
  }
  const int64_t side = devices == 1 ? 1 : 2;
  return {pjrt::Plugin::load(libtpu),
          topology,
          {{"chip_config_name", std::string(megacore ? "megacore" : "default")},
           {"chips_per_host_bounds", std::vector<int64_t>{side, side, 1}}}};
}

}  // namespace tpu::platform
