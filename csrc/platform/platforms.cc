#include "platform/platforms.h"

#include <cstdio>

#include "host/machine.h"
#include "host/settings.h"
#include "pjrt/compile_options.h"
#include "platform/cuda/cuda.h"
#include "platform/tpu/libtpu_variables.h"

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
  for (const char* flags : {"XLA_FLAGS", "LIBTPU_INIT_ARGS"}) {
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
  // Another plugin shows one device, since only starting it would tell how many it has.
  if (name != "tpu") return name == "cpu" ? settings::cpu_devices() : 1;
  return std::max(static_cast<int>(visible_chips(host_chips(), settings::text).size()), 1);
}

const std::string& Platforms::plugin_path(const std::string& name) const {
  const auto found = installation_.plugins.find(name);
  if (found != installation_.plugins.end()) return found->second;
  const std::map<std::string, std::string> packages{
      {"tpu", "libtpu"}, {"cpu", "xla-cpu-pjrt"}, {"cuda", "jax-cuda13-pjrt"}};
  fail("the PJRT plugin for ", name, " is not installed; run: pip install ", packages.at(name));
}

pjrt::Client Platforms::connect(const std::string& name,
                                const std::optional<Placement>& rank) const {
  if (name == "tpu") Tpu::claim_chips(rank);
  isolate_libtpu();
  // The plugins announce themselves at the level of information.
  setenv("TF_CPP_MIN_LOG_LEVEL", "1", /*replace=*/0);
  const auto& plugin = pjrt::Plugin::load(name.starts_with('/') ? name : plugin_path(name));
  if (name == "cpu") return {plugin, Cpu::prepare(plugin)};
  return {plugin, name == "cuda" ? Cuda::client_options() : pjrt::Options()};
}

std::unique_ptr<const Platform> Platforms::platform_of(const pjrt::Client& client) {
  const std::string name = client.platform_name();
  if (name == "tpu") return std::make_unique<Tpu>(pallas_);
  if (name != "cpu") return std::make_unique<Cuda>(pallas_);
  return std::make_unique<Cpu>(pallas_,
                               Cpu::register_kernels(client.plugin(), installation_.cpu_kernels));
}

Backend Platforms::start(const std::optional<Placement>& rank) {
  settings::validate();
  if (const auto slice = settings::verify()) {
    TpuCompiler::require_known(*slice);
    plugin_path("tpu");
  }
  const std::string name = chosen_name();
  Backend backend{
      .name = name, .client = connect(name, rank), .has_claimed_devices = name == "tpu"};
  backend.platform = platform_of(backend.client);
  backend.fingerprint = fingerprint_of(backend);
  backend.has_memory_limit = backend.client.memory_limit(backend.client.devices()[0]).has_value();
  if (!settings::platform() && host_chips().empty()) {
    std::fputs(
        "torch_tpu: no TPU found, so device \"tpu\" runs on the CPU through XLA "
        "(TORCH_TPU_PLATFORM=cpu silences this).\n",
        stderr);
  }
  return backend;
}

TpuCompiler& Platforms::tpu_compiler(const std::string& slice) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = compilers_.find(slice); found != compilers_.end()) return *found->second;
  }
  TpuCompiler::require_known(slice);
  auto compiler = std::make_unique<TpuCompiler>(slice, plugin_path("tpu"), tpu_, diagnostics_);
  const std::scoped_lock lock(mutex_);
  return *compilers_.try_emplace(slice, std::move(compiler)).first->second;
}

TpuCompiler* Platforms::verifier() {
  const auto slice = settings::verify();
  return slice ? &tpu_compiler(*slice) : nullptr;
}

}  // namespace tpu::platform
