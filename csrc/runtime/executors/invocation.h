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
  programs::ProgramSelector::Inputs padding_of_inputs() const;
  void upload_scalars();
  void require_memory() const;
  std::shared_ptr<pjrt::Buffer> next_turn() const;
  void launch_step(size_t index, const std::vector<bool>& donatable);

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
  // The registers after the inputs.
  std::vector<pjrt::Buffer> made_;
  // The words of each step. Those that are equal, as the layers of a model have, share a buffer.
  std::vector<PJRT_Buffer*> words_;
  std::vector<pjrt::Buffer> word_buffers_;
  std::vector<Launch::Part> parts_;
  bool has_taken_turn_ = false, has_overwritten_inputs_ = false;
};

}  // namespace tpu::runtime
