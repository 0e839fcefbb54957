#include "platform/tpu/compiler.h"

#include "diagnostics/metrics.h"
#include "host/settings.h"
#include "pjrt/compile_options.h"
#include "platform/tpu/chips.h"
#include "support/error.h"

namespace tpu::platform {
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

const Slice& find_slice(const std::string& chip) {
  for (const Slice& slice : kSlices) {
    if (chip == slice.name || chip == slice.topology) return slice;
  }
  fail("TORCH_TPU_VERIFY is \"", chip, "\"; set it to one of ",
       join(kSlices | std::views::transform(&Slice::name)));
}

pjrt::Topology describe(const Slice& slice, const std::string& libtpu) {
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
  return {pjrt::Plugin::load(libtpu),
          slice.topology,
          {{"chip_config_name", std::string(slice.megacore ? "megacore" : "default")},
           {"chips_per_host_bounds", std::vector<int64_t>{side, side, 1}}}};
}

}  // namespace

std::vector<std::tuple<std::string, std::string, int64_t>> TpuCompiler::slices() {
  std::vector<std::tuple<std::string, std::string, int64_t>> all;
  all.reserve(kSlices.size());
  for (const Slice& slice : kSlices) all.emplace_back(slice.name, slice.topology, slice.devices);
  return all;
}

void TpuCompiler::require_known(const std::string& slice) { find_slice(slice); }

TpuCompiler::TpuCompiler(std::string slice, const std::string& libtpu, const Tpu& platform,
                         diagnostics::Diagnostics& diagnostics)
    : slice_(std::move(slice)),
      topology_(describe(find_slice(slice_), libtpu)),
      platform_(platform),
      diagnostics_(diagnostics) {}

void TpuCompiler::verify(const ir::Graph& graph, const std::vector<int64_t>& donations,
                         const std::vector<int64_t>& ranks) {
  const int64_t devices = find_slice(slice_).devices;
  TPU_REQUIRE(ranks.empty() || std::ranges::max(ranks) < devices, "a collective of the ranks ",
              ranks, " does not fit the ", devices, " device(s) of ", slice_,
              ". Set TORCH_TPU_VERIFY to a larger slice, such as v6e-8");
  try {
    const int64_t bytes = compile(graph, donations, ranks, {}).temporary_bytes;
    most_temporary_bytes_ = std::max(most_temporary_bytes_.load(), bytes);
  } catch (const Error& error) {
    throw Error(error.kind(), str("the TPU compiler refused a program for ", slice_,
                                  " (TORCH_TPU_VERIFY): ", error.what()));
  }
}

pjrt::Statistics TpuCompiler::compile(const ir::Graph& graph, const std::vector<int64_t>& donations,
                                      const std::vector<int64_t>& ranks,
                                      const pjrt::Options& extra_flags) const {
  return compile(platform_.to_stablehlo(graph, donations), ranks, extra_flags);
}

pjrt::Statistics TpuCompiler::compile(std::string stablehlo, const std::vector<int64_t>& ranks,
                                      const pjrt::Options& extra_flags) const {
  pjrt::Options flags = platform_.compiler_flags({});
  flags.insert(flags.end(), extra_flags.begin(), extra_flags.end());
  diagnostics::Dump dump(str(Hash().add(stablehlo).hex(), '.', slice_), diagnostics_.reports);
  dump.add_stablehlo(stablehlo, flags);
  return topology_.compile(std::move(stablehlo), pjrt::compile_options(flags, ranks));
}

}  // namespace tpu::platform
