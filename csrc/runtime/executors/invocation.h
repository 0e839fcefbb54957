#pragma once

#include "host/interrupt.h"
#include "runtime/runtime.h"

namespace tpu::runtime {

// One real launch of a trace.
class Invocation final : public Prepared {
 public:
  Invocation(Runtime& runtime, const Request& request);

  std::vector<ir::Value> launch(const std::vector<bool>& donatable) override;

 private:
  programs::Selection select() const;
  void require_memory() const;
  std::vector<PendingChecks> checks_of_outputs(const LaunchPtr& launch) const;

  // The other ranks would not agree on a program a second time.
  host::Interruptibility interruptibility_;
  Runtime& runtime_;
  Device& device_;
  const shapes::Trace& trace_;
  const Request& request_;
  programs::Selection selection_;
  // One buffer may be two inputs with different padding, and then is replaced for the second.
  std::vector<AllocationPtr> allocations_;
  std::vector<PJRT_Buffer*> arguments_;
  pjrt::Buffer scalars_;
};

}  // namespace tpu::runtime
