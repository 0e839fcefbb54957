// On the CPU, a step that fails never gets to its backward pass or its optimiser. So here all the
// ops of those depend on the checks before them, even the ones that read nothing doubtful, such as
// a weight's decay.
#pragma once

#include <c10/core/Device.h>

#include "runtime/slot.h"

namespace tpu::device {

// One thread's part in a backward pass. Each of its ops depends on all that the earlier ones did.
class BackwardPass {
 public:
  // Null outside a pass. At its first op, this arranges the cut at its end.
  static BackwardPass* current();
  // The next pass on this thread begins with the doubt of the tensors that it differentiates.
  static void expect(runtime::DoubtPtr roots);

  explicit BackwardPass(int id) : id_(id) {}

  const runtime::DoubtPtr& doubt() const { return doubt_; }
  // Gives the doubt of the pass, once that includes `doubt`.
  const runtime::DoubtPtr& absorb(const runtime::DoubtPtr& doubt);
  void note_written(const runtime::DoubtPtr& doubt);

 private:
  void finish(c10::DeviceIndex device, runtime::Recorder recorder);

  int id_;
  runtime::DoubtPtr doubt_;
  // The doubts that it has given to tensors.
  std::vector<runtime::DoubtPtr> written_;
};

// Until the step ends, or an error is raised, this thread's ops depend on `gradients`, which is the
// doubt that joins the `parts`.
void begin_optimizer_step(runtime::DoubtPtr gradients, std::vector<runtime::DoubtPtr> parts,
                          bool are_known_to_pass);
void end_optimizer_step();
bool in_optimizer_step();
bool is_part_of_step(const runtime::DoubtPtr& doubt);
// Whether this is the doubt of a step that has waited for its checks.
bool is_known_to_pass(const runtime::DoubtPtr& doubt);

// What the thread's next op outside a backward pass depends on before it has read anything.
runtime::DoubtPtr doubt_of_step();

// A gradient that a failed pass left is empty to the passes that follow the raising of its error.
void forget_failed_gradient(runtime::Slot& updated);

}  // namespace tpu::device
