#pragma once

#include <atomic>
#include <map>

#include "pjrt/client.h"
#include "platform/platform.h"
#include "platform/tpu/pallas.h"

namespace tpu::platform {

// XLA FFI handlers, by the names of platform/cpu/kernel_calls.h.
using CpuKernels = std::map<std::string_view, void*>;

class Cpu final : public Platform {
 public:
  // `has_kernels` says whether those of platform/cpu/kernels are registered with the plugin.
  Cpu(PallasKernels& pallas, bool has_kernels) : pallas_(pallas), has_kernels_(has_kernels) {}

  // Starts XLA's own CPU plugin.
  static pjrt::Client connect(const pjrt::Plugin& plugin);
  // False if they are not wanted, or the plugin takes none.
  static bool register_kernels(const pjrt::Plugin& plugin, const CpuKernels& kernels);

  Capabilities capabilities() const override {
    return {.fuses_collectives = has_kernels_, .is_host = true};
  }
  lower::Passes passes() const override;
  pjrt::Options compiler_flags(const ir::Graph& graph) const override;
  Hash fingerprint() const override;
  void require_memory(int64_t bytes, const std::function<void()>& finish_work) const override;
  void release_cached_memory() const override;

 private:
  PallasKernels& pallas_;
  bool has_kernels_;
  // The bytes that may be taken before the host is asked again, and those that programs in flight
  // may be yet to take.
  mutable std::atomic<int64_t> credit_{0}, promised_{0};
};

}  // namespace tpu::platform
