#include "platform/tpu/compiler.h"

#include "diagnostics/metrics.h"
#include "host/settings.h"
#include "pjrt/compile_options.h"
#include "platform/tpu/chips.h"
#include "programs/dump.h"
#include "runtime/backend.h"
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

constexpr target::Target kTpu{.platform = target::Platform::Tpu};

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

const TpuCompiler* TpuCompiler::get() {
  const auto chip = settings::verify();
  return chip ? &of(*chip) : nullptr;
}

const TpuCompiler& TpuCompiler::of(const std::string& chip) {
  static auto& verifiers = *new std::map<std::string, const TpuCompiler*>;
  const TpuCompiler*& verifier = verifiers[chip];
  if (verifier == nullptr) verifier = new TpuCompiler(chip);
  return *verifier;
}

std::vector<std::tuple<std::string, std::string, int64_t>> TpuCompiler::slices() {
  std::vector<std::tuple<std::string, std::string, int64_t>> all;
  all.reserve(kSlices.size());
  for (const Slice& slice : kSlices) all.emplace_back(slice.name, slice.topology, slice.devices);
  return all;
}

void TpuCompiler::validate(const std::string& chip) {
  find_slice(chip);
  plugin_path("tpu");
}

int64_t TpuCompiler::take_most_temporary_bytes() { return std::exchange(most_temporary_bytes, 0); }

std::string TpuCompiler::stablehlo(const ir::Graph& graph, const std::vector<int64_t>& donations) {
  return kTpu.to_stablehlo(graph, donations);
}

TpuCompiler::TpuCompiler(std::string chip)
    : chip_(std::move(chip)), topology_(describe(find_slice(chip_))) {}

void TpuCompiler::verify(const ir::Graph& graph, const std::vector<int64_t>& donations,
                         const std::vector<int64_t>& ranks) const {
  const int64_t devices = find_slice(chip_).devices;
  TPU_REQUIRE(ranks.empty() || std::ranges::max(ranks) < devices, "a collective of the ranks ",
              ranks, " does not fit the ", devices, " device(s) of ", chip_,
              ". Set TORCH_TPU_VERIFY to a larger slice, such as v6e-8");
  try {
    const int64_t bytes = compile(graph, donations, ranks, {}).temporary_bytes;
    most_temporary_bytes = std::max(most_temporary_bytes, bytes);
  } catch (const Error& error) {
    throw Error(error.kind(), str("the TPU compiler refused a program for ", chip_,
                                  " (TORCH_TPU_VERIFY): ", error.what()));
  }
  ++metrics().programs_verified;
}

pjrt::Statistics TpuCompiler::compile(const ir::Graph& graph, const std::vector<int64_t>& donations,
                                      const std::vector<int64_t>& ranks,
                                      const pjrt::Options& extra_flags) const {
  return compile(stablehlo(graph, donations), ranks, extra_flags);
}

pjrt::Statistics TpuCompiler::compile(std::string stablehlo, const std::vector<int64_t>& ranks,
                                      const pjrt::Options& extra_flags) const {
  pjrt::Options flags = kTpu.compiler_flags();
  flags.insert(flags.end(), extra_flags.begin(), extra_flags.end());
  const Dump dump(str(Hash().add(stablehlo).hex(), '.', chip_), stablehlo, flags);
  return topology_.compile(std::move(stablehlo), pjrt::compile_options(flags, ranks));
}

}  // namespace tpu::runtime
