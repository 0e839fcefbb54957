#include "runtime/verify.h"

#include "pjrt/compile_options.h"
#include "runtime/backend.h"
#include "runtime/chips.h"
#include "runtime/metrics.h"
#include "runtime/settings.h"
#include "support/error.h"

namespace tpu::runtime {
namespace {

struct Slice {
  std::string_view name;
  std::string_view topology;
  int64_t devices = 4;
  bool megacore = false;
};

constexpr std::array kSlices = {
    Slice{.name = "v4-8", .topology = "v4:2x2x1", .megacore = true},
    Slice{.name = "v5e-1", .topology = "v5e:1x1", .devices = 1},
    Slice{.name = "v5e-4", .topology = "v5e:2x2"},
    Slice{.name = "v5e-8", .topology = "v5e:2x4", .devices = 8},
    Slice{.name = "v5p-8", .topology = "v5p:2x2x1", .megacore = true},
    Slice{.name = "v6e-1", .topology = "v6e:1x1", .devices = 1},
    Slice{.name = "v6e-4", .topology = "v6e:2x2"},
    Slice{.name = "v6e-8", .topology = "v6e:2x4", .devices = 8},
    Slice{.name = "tpu7x-8", .topology = "tpu7x:2x2x1", .devices = 8},
};

int64_t most_temporary_bytes = 0;

const Slice& find_slice(const std::string& chip) {
  for (const Slice& slice : kSlices) {
    if (chip == slice.name || chip == slice.topology) return slice;
  }
  fail("TORCH_TPU_VERIFY is \"", chip, "\"; set it to one of ",
       join(kSlices | std::views::transform(&Slice::name)));
}

pjrt::Topology describe(const Slice& slice) {
  if (host_chips().empty()) {
    // These stand in for the metadata server, and keep libtpu from locking or logging.
    isolate_libtpu();
    setenv("TPU_ACCELERATOR_TYPE", "v6e-1", /*replace=*/0);
    setenv("TPU_WORKER_HOSTNAMES", "localhost", /*replace=*/0);
    setenv("TPU_WORKER_ID", "0", /*replace=*/0);
    setenv("ALLOW_MULTIPLE_LIBTPU_LOAD", "1", /*replace=*/0);
    setenv("TPU_LOG_DIR", "disabled", /*replace=*/0);
  }
  const int64_t side = slice.devices == 1 ? 1 : 2;
  return {pjrt::Plugin::load(plugin_path("tpu")),
          slice.topology,
          {{"chip_config_name", std::string(slice.megacore ? "megacore" : "default")},
           {"chips_per_host_bounds", std::vector<int64_t>{side, side, 1}}}};
}

}  // namespace

const Verifier* Verifier::get() {
  static auto& verifiers = *new std::map<std::string, const Verifier*>;
  const auto chip = settings::verify();
  if (!chip) return nullptr;
  const Verifier*& verifier = verifiers[*chip];
  if (verifier == nullptr) verifier = new Verifier(*chip);
  return verifier;
}

void Verifier::validate(const std::string& chip) {
  find_slice(chip);
  plugin_path("tpu");
}

int64_t Verifier::take_most_temporary_bytes() { return std::exchange(most_temporary_bytes, 0); }

Verifier::Verifier(std::string chip)
    : chip_(std::move(chip)), topology_(describe(find_slice(chip_))) {}

void Verifier::verify(const ir::Graph& graph, const std::vector<int64_t>& donations,
                      const std::vector<int64_t>& ranks) const {
  const int64_t devices = find_slice(chip_).devices;
  TPU_REQUIRE(ranks.empty() || std::ranges::max(ranks) < devices, "a collective of the ranks ",
              ranks, " does not fit the ", devices, " device(s) of ", chip_,
              ". Set TORCH_TPU_VERIFY to a larger slice, such as v6e-8");
  const target::Target tpu{.platform = target::Platform::Tpu};
  try {
    const int64_t bytes = topology_.compile(tpu.to_stablehlo(graph, donations),
                                            pjrt::compile_options(tpu.compiler_flags(), ranks));
    most_temporary_bytes = std::max(most_temporary_bytes, bytes);
  } catch (const Error& error) {
    throw Error(error.kind(), str("the TPU compiler refused a program for ", chip_,
                                  " (TORCH_TPU_VERIFY): ", error.what()));
  }
  ++metrics().programs_verified;
}

}  // namespace tpu::runtime
