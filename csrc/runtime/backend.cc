#include "runtime/backend.h"

#include <pthread.h>

#include <cstdio>
#include <mutex>

#include "host/machine.h"
#include "host/settings.h"
#include "pjrt/compile_options.h"
#include "platform/cpu/block_cache.h"
#include "platform/tpu/compiler.h"
#include "support/error.h"

namespace tpu::runtime {
namespace {

std::atomic<const Backend*> instance{nullptr};
std::atomic<bool> forked{false};

int chip_count() { return static_cast<int>(host_chips().size()); }

struct Numbering {
  int count = 1, own = -1;
};

// Launchers set their variables after a fork, so the numbering is open until PJRT starts.
std::atomic<Numbering> settled;
std::mutex placement_mutex;
std::optional<std::pair<Placement, Numbering>> placed;

int devices_of_a_lone_process() {
  const std::string platform = platform_name();
  // Another plugin shows one device, since only starting it would tell how many it has.
  if (platform != "tpu") return platform == "cpu" ? settings::cpu_devices() : 1;
  return std::clamp(static_cast<int>(visible_chips(host_chips(), settings::text).size()), 1,
                    kMostDevices);
}

std::optional<Placement> placement() {
  const std::scoped_lock lock(placement_mutex);
  return placed ? placed->first : Placement::of(settings::text);
}

Numbering numbering() noexcept {
  if (started()) return settled.load(std::memory_order_relaxed);
  try {
    const std::scoped_lock lock(placement_mutex);
    if (placed) return placed->second;
    const auto rank = Placement::of(settings::text);
    if (!rank) return {devices_of_a_lone_process()};
    return {std::clamp(rank->local_size, devices_of_a_lone_process(), kMostDevices),
            rank->local_rank % kMostDevices};
  } catch (const std::exception&) {
    return {};
  }
}

void claim_chips() {
  if (const auto rank = placement()) {
    for (const auto& [name, value] : libtpu_variables(*rank, host_chips(), settings::text))
      setenv(name.c_str(), value.c_str(), /*replace=*/1);
  }
  std::vector<Chip> wanted;
  for (const int chip : visible_chips(host_chips(), settings::text))
    wanted.push_back(host_chips()[chip]);
  require_free(wanted);
}

bool is_path(const std::string& platform) { return platform.starts_with('/'); }

pjrt::Client connect(const std::string& platform) {
  TPU_REQUIRE(platform != "tpu" || chip_count() > 0,
              "TORCH_TPU_PLATFORM is tpu, but this host has no TPU chips. Unset it to run on the "
              "CPU, and set TORCH_TPU_VERIFY=v6e-1 to compile for a TPU as well");
  isolate_libtpu();
  if (platform == "tpu") claim_chips();
  // The plugins announce themselves at the level of information.
  setenv("TF_CPP_MIN_LOG_LEVEL", "1", /*replace=*/0);
  const auto& plugin = pjrt::Plugin::load(is_path(platform) ? platform : plugin_path(platform));
  pjrt::Options options;
  if (platform == "cpu") {
    cache_large_blocks_of(plugin.path());
    options.emplace_back("cpu_device_count", int64_t{settings::cpu_devices()});
  }
  // By default the plugin takes most of the GPU's memory, which PyTorch's CUDA backend may need.
  if (platform == "cuda") options.emplace_back("preallocate", false);
  return {plugin, options};
}

target::Target target_of(const pjrt::Client& client) {
  const std::string name = client.platform_name();
  if (name == "tpu") return {.platform = target::Platform::Tpu};
  if (name != "cpu") return {.platform = target::Platform::Other};
  const auto& kernels = installation().cpu_kernels;
  const auto install = [&](const auto& kernel) {
    return client.plugin().register_host_handler(kernel.first, kernel.second);
  };
  return {.platform = target::Platform::Cpu,
          .cpu_kernels =
              settings::cpu_kernels() && !kernels.empty() && std::ranges::all_of(kernels, install)};
}

}  // namespace

Installation& installation() {
  static auto& installed = *new Installation;
  return installed;
}

Hash flash_fingerprint() {
  Hash hash;
  for (const std::string& file : installation().flash_files) hash.add(library_fingerprint(file));
  return hash;
}

const std::string& plugin_path(const std::string& platform) {
  const auto found = installation().plugins.find(platform);
  if (found != installation().plugins.end()) return found->second;
  const std::map<std::string, std::string> packages{
      {"tpu", "libtpu"}, {"cpu", "xla-cpu-pjrt"}, {"cuda", "jax-cuda13-pjrt"}};
  fail("the PJRT plugin for ", platform, " is not installed; run: pip install ",
       packages.at(platform));
}

std::string platform_name() {
  if (const Backend* backend = instance.load()) return backend->platform();
  return settings::platform().value_or(chip_count() > 0 ? "tpu" : "cpu");
}

int device_count() noexcept { return numbering().count; }

int own_device() noexcept { return numbering().own; }

void place(const Placement& placement, int current) {
  const Numbering before = numbering();
  if (started() && before.own >= 0) return;
  TPU_REQUIRE(!started() || platform_name() != "tpu",
              "this process has already taken the chips of its host for itself. Call "
              "torch.distributed.init_process_group before the first tensor on \"tpu\"");
  if (started() && before.count > 1) return;
  // Autograd may already have made its threads, one for each device that there was then.
  const int own = before.own >= 0                       ? before.own
                  : placement.local_rank < before.count ? placement.local_rank
                                                        : current;
  const Numbering after{std::clamp(placement.local_size, before.count, kMostDevices), own};
  const std::scoped_lock lock(placement_mutex);
  placed = {placement, after};
  settled = after;
}

bool started() { return instance.load() != nullptr; }

bool in_bad_fork() { return forked.load(std::memory_order_relaxed); }

void require_not_forked() {
  TPU_REQUIRE(
      !in_bad_fork(),
      "Cannot use device \"tpu\" in a forked subprocess once the parent has used it. To use "
      "it with multiprocessing, choose the 'spawn' start method");
}

const Backend& Backend::get() {
  require_not_forked();
  if (const Backend* backend = instance.load()) return *backend;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!started()) {
    settings::validate();
    if (const auto chip = settings::verify()) TpuCompiler::validate(*chip);
    settled = numbering();
    instance = new Backend(platform_name());
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    if (!settings::platform() && chip_count() == 0) {
      std::fputs(
          "torch_tpu: no TPU found, so device \"tpu\" runs on the CPU through XLA "
          "(TORCH_TPU_PLATFORM=cpu silences this).\n",
          stderr);
    }
  }
  return *instance.load();
}

Backend::Backend(const std::string& platform)
    : platform_(platform), client_(connect(platform)), target_(target_of(client_)) {
  fingerprint_.add(own_fingerprint())
      .add(library_fingerprint(client_.plugin().path()))
      .add(client_.platform_version())
      .add(client_.device_kind(device(0)))
      .add(pjrt::compile_options(target_.compiler_flags()))
      .add(target_.cpu_kernels ? 1 : 0);
  if (target_.platform == target::Platform::Cpu) fingerprint_.add(cpu_description());
  if (target_.platform == target::Platform::Tpu) fingerprint_.add(flash_fingerprint());
  for (const char* flags : {"XLA_FLAGS", "LIBTPU_INIT_ARGS"}) {
    const char* value = std::getenv(flags);
    fingerprint_.add(value == nullptr ? "" : value);
  }
}

PJRT_Device* Backend::device(int index) const {
  if (settled.load().own >= 0) index = 0;
  TPU_REQUIRE(index >= 0 && index < std::ssize(client_.devices()), "there is no device tpu:", index,
              "; the ", platform_, " plugin found ", client_.devices().size());
  return client_.devices()[index];
}

}  // namespace tpu::runtime
