#include "platform/platforms.h"

#include <cstdio>

#include "host/machine.h"
#include "host/settings.h"
#include "pjrt/compile_options.h"
#include "platform/cuda/cuda.h"
#include "platform/tpu/libtpu_variables.h"
#include "platform/tpu/slices.h"

namespace tpu::platform {
namespace {

Hash fingerprint_of(const Backend& backend) {
  const pjrt::Client& client = backend.client;
  TPU_REQUIRE(!client.devices().empty(), "the ", backend.name, " plugin found no device");
  Hash hash = host::own_fingerprint()
                  .add(host::library_fingerprint(client.plugin().path()))
                  .add(client.platform_version())
                  .add(client.device_kind(client.devices()[0]))
                  .add(pjrt::compile_options(backend.platform->compiler_flags({})))
                  .add(backend.platform->fingerprint());
  // The last two are the topology, for which a program with collectives is compiled.
  for (const char* flags :
       {"XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"}) {
    const char* value = std::getenv(flags);
    hash.add(value == nullptr ? "" : value);
  }
  return hash;
}

}  // namespace

std::string Platforms::chosen_name() {
  return settings::platform().value_or(host_chips().empty() ? "cpu" : "tpu");
}

int Platforms::devices_of_a_lone_process() {
  const std::string name = chosen_name();
  if (name == "cuda") return std::max(Cuda::count_gpus(), 1);
  // Another plugin shows one device, since only starting it would tell how many it has.
  if (name != "tpu") return name == "cpu" ? settings::cpu_devices() : 1;
  return std::max(static_cast<int>(visible_chips(host_chips(), settings::text).size()), 1);
}

bool Platforms::ranks_start_together() {
  const std::string name = chosen_name();
  return name != "cpu" && name != "cuda";
}

std::optional<int> Platforms::only_chip() {
  return chosen_name() == "tpu" ? Tpu::only_chip() : std::nullopt;
}

std::vector<std::tuple<std::string, std::string, int64_t>> Platforms::slices() {
  std::vector<std::tuple<std::string, std::string, int64_t>> all;
  for (const Slice& slice : Slice::all())
    all.emplace_back(slice.name, slice.topology, slice.devices);
  return all;
}

const std::string& Platforms::plugin_path(const std::string& name) const {
  const auto found = installation_.plugins.find(name);
  if (found != installation_.plugins.end()) return found->second;
  const std::map<std::string, std::string> packages{
      {"tpu", "libtpu"}, {"cpu", "xla-cpu-pjrt"}, {"cuda", "'open-torch-tpu[cuda]'"}};
  fail("the PJRT plugin for ", name, " is not installed; run: pip install ", packages.at(name));
}

pjrt::Client Platforms::connect(const std::string& name,
                                const std::optional<Placement>& rank) const {
  if (name == "tpu") Tpu::claim_chips(rank);
  isolate_libtpu();
  // The plugins announce themselves at the level of information.
  setenv("TF_CPP_MIN_LOG_LEVEL", "1", /*replace=*/0);
  if (name == "cuda") return {Cuda::load(plugin_path(name)), Cuda::client_options(rank)};
  const auto& plugin = pjrt::Plugin::load(name.starts_with('/') ? name : plugin_path(name));
  if (name == "cpu") return Cpu::connect(plugin);
  return {plugin, name == "tpu" ? Tpu::client_options() : pjrt::Options()};
}

std::unique_ptr<const Platform> Platforms::platform_of(const pjrt::Client& client) {
  const std::string name = client.platform_name();
  if (name == "tpu")
    return std::make_unique<Tpu>(pallas_, client.device_kind(client.devices().front()));
  if (name != "cpu") return std::make_unique<Cuda>(pallas_, client.plugin().path());
  return std::make_unique<Cpu>(pallas_,
                               Cpu::register_kernels(client.plugin(), installation_.cpu_kernels));
}

Backend Platforms::start(const std::optional<Placement>& rank) {
  settings::validate();
  verifier.require_compiler();
  const std::string name = chosen_name();
  Backend backend{
      .name = name, .client = connect(name, rank), .has_claimed_devices = name == "tpu"};
  backend.platform = platform_of(backend.client);
  backend.fingerprint = fingerprint_of(backend);
  backend.has_memory_limit = backend.client.memory(backend.client.devices()[0]).has_value();
  if (!settings::platform() && host_chips().empty()) {
    std::fputs(
        "torch_tpu: no TPU found, so device \"tpu\" runs on the CPU through XLA "
        "(TORCH_TPU_PLATFORM=cpu silences this).\n",
        stderr);
  }
  return backend;
}

const OfflineCompiler& Platforms::compiler(const std::string& target) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = compilers_.find(target); found != compilers_.end())
      return *found->second;
  }
  std::unique_ptr<OfflineCompiler> compiler;
  if (target == Cuda::kTarget) {
    const std::string& plugin = plugin_path("cuda");
    compiler = std::make_unique<OfflineCompiler>(target, Cuda::describe_target(plugin),
                                                 std::make_unique<Cuda>(pallas_, plugin),
                                                 diagnostics_.reports);
  } else {
    const Slice& slice = Slice::find(target);
    compiler =
        std::make_unique<OfflineCompiler>(target, slice.describe(plugin_path("tpu")),
                                          std::make_unique<Tpu>(pallas_), diagnostics_.reports);
  }
  const std::scoped_lock lock(mutex_);
  return *compilers_.try_emplace(target, std::move(compiler)).first->second;
}

}  // namespace tpu::platform
