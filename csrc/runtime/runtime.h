#pragma once

#include <array>

#include "collectives/agreement.h"
#include "host/settings.h"
#include "runtime/device.h"
#include "runtime/errors/ledger.h"
#include "runtime/executors/dry_run.h"
#include "runtime/numbering.h"

namespace tpu::runtime {

// Owns all the state of the backend. Making it reads no setting and starts nothing.
class Runtime {
 public:
  // The one of this process. It is never destroyed, since tensors may die at any point of the exit.
  static Runtime& get() {
    Runtime* runtime = instance_.load(std::memory_order_acquire);
    return runtime != nullptr ? *runtime : create();
  }

  diagnostics::Diagnostics diagnostics;
  platform::Platforms platforms{diagnostics};
  Numbering numbering;
  collectives::Groups groups;
  collectives::Agreement agreement{groups};
  Ledger errors;
  Runner runner{*this};
  DryRun dry_run{*this};
  // Counts the open regions of spmd_safe, which hold for the whole process.
  std::atomic<int> fusion_regions{0};

  Device& device(int index) { return *devices_.at(index); }

  // These start the platform if need be.
  const platform::Backend& backend() { return state().backend; }
  programs::ProgramCache& cache() { return state().cache; }
  programs::ProgramSelector& selector() { return state().selector; }
  PJRT_Device* pjrt_device(int index);

  bool started() const { return state_.load(std::memory_order_acquire) != nullptr; }
  std::string platform_name();
  // As Numbering::place, unless the devices that are in use rule it out.
  void become_rank(const platform::Placement& placement, int current);

  // PJRT's threads do not survive a fork, so a child of a started process cannot use it.
  bool in_bad_fork() const { return forked_.load(std::memory_order_relaxed); }
  void require_not_forked() const {
    TPU_REQUIRE(!in_bad_fork(),
                "Cannot use device \"tpu\" in a forked subprocess once the parent has used it. To "
                "use it with multiprocessing, choose the 'spawn' start method");
  }

  EagerMode eager_mode();
  void set_eager_mode(EagerMode mode) { eager_mode_ = mode; }

  // The compiler's flags that the user has set for the whole process, and then a program's `own`.
  pjrt::Options compiler_flags(const pjrt::Options& own = {}) const;
  void set_compiler_flags(pjrt::Options flags);

 private:
  // What exists once the platform has started.
  struct State {
    explicit State(Runtime& runtime);

    platform::Backend backend;
    programs::ProgramCache cache;
    programs::ProgramSelector selector{cache};
  };

  Runtime();
  static Runtime& create();
  State& state() {
    require_not_forked();
    return started() ? *state_.load(std::memory_order_relaxed) : start();
  }
  State& start();

  static std::atomic<Runtime*> instance_;
  std::array<std::unique_ptr<Device>, kMostDevices> devices_;
  std::atomic<State*> state_{nullptr};
  std::atomic<bool> starting_{false}, forked_{false};
  // Until it is first asked for, it follows the settings.
  static constexpr auto kUnread = static_cast<EagerMode>(0xff);
  std::atomic<EagerMode> eager_mode_{kUnread};
  mutable SpinLock flags_mutex_;
  pjrt::Options compiler_flags_;
};

}  // namespace tpu::runtime
