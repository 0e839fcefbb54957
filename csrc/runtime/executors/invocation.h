#pragma once

#include "host/interrupt.h"
#include "runtime/executors/step_launches.h"
#include "runtime/runtime.h"

namespace tpu::runtime {

// One real launch of a trace.
class Invocation final : public Prepared {
 public:
  Invocation(Runtime& runtime, const Request& request);

  std::vector<ir::Value> launch(const std::vector<bool>& donatable) override;

 private:
  programs::Selection select() const;
  programs::ProgramSelector::Inputs padding_of_inputs() const;
  void require_memory() const;
  bool should_hand_over() const;
  void give_up(const std::vector<int32_t>& overwritten);
  void launch_here();
  void hand_over();

  // The other ranks would not agree on a program a second time.
  host::Interruptibility interruptibility_;
  Runtime& runtime_;
  Device& device_;
  const shapes::Trace& trace_;
  const Request& request_;
  programs::Selection selection_;
  const programs::Program& program_;
  // One buffer may be two inputs with different padding, and then is replaced for the second.
  std::vector<AllocationPtr> inputs_;
  std::shared_ptr<StepLaunches> steps_;
  // To the device's launcher.
  bool hands_over_ = false;
};

}  // namespace tpu::runtime
