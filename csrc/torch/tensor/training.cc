#include "torch/tensor/training.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "host/interrupt.h"
#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/dispatch/recording.h"
#include "torch/tensor/convert.h"

namespace tpu::device {
namespace {

using runtime::DoubtPtr;
using runtime::Runtime;

enum class Phase : uint8_t { Elsewhere, InStep, AfterStep };
thread_local constinit Phase phase = Phase::Elsewhere;

struct Step {
  DoubtPtr gradients;
  // Sorted.
  std::vector<DoubtPtr> parts;
  uint64_t reports = 0;
  bool are_known_to_pass = false;
};
thread_local Step step;

// The callback at the end of each pass owns it.
thread_local std::vector<std::weak_ptr<BackwardPass>> open_passes;
thread_local constinit BackwardPass* latest_pass = nullptr;
thread_local constinit int latest_id = -1;
thread_local DoubtPtr next_roots;

}  // namespace

BackwardPass* BackwardPass::current() {
  const int id = torch::autograd::get_current_graph_task_id();
  if (id < 0) return nullptr;
  if (std::exchange(latest_id, id) == id) return latest_pass;
  std::erase_if(open_passes, [](const auto& pass) { return pass.expired(); });
  for (const auto& each : open_passes) {
    if (const auto pass = each.lock(); pass && pass->id_ == id) return latest_pass = pass.get();
  }
  const auto pass = std::make_shared<BackwardPass>(id);
  open_passes.push_back(pass);
  if (next_roots) pass->absorb(std::exchange(next_roots, nullptr));
  torch::autograd::Engine::get_default_engine().queue_callback(
      [pass, device = current_device(), recorder = identify_recorder()] {
        pass->finish(device, recorder);
      });
  return latest_pass = pass.get();
}

void BackwardPass::expect(DoubtPtr roots) { next_roots = std::move(roots); }

const DoubtPtr& BackwardPass::absorb(const DoubtPtr& doubt) {
  if (doubt == doubt_) return doubt_;
  // Its own doubts will get its summary, which those from before it must not.
  doubt_ = covers(doubt_, doubt) ? doubt_
           : doubt_ && covers(doubt, doubt_)
               ? doubt
               : make_doubt(runtime::Doubt::Kind::Either, {doubt, doubt_});
  note_written(doubt_);
  return doubt_;
}

void BackwardPass::note_written(const DoubtPtr& doubt) {
  const bool is_own =
      doubt && (doubt == doubt_ || (!written_.empty() && doubt->serial > written_[0]->serial));
  if (is_own && (written_.empty() || written_.back() != doubt)) written_.push_back(doubt);
}

// The end of a backward pass is a cut: there the activations are gone, and a training loop that
// reads nothing still falls into the same programs.
void BackwardPass::finish(c10::DeviceIndex device, runtime::Recorder recorder) {
  std::ranges::sort(written_, {}, [](const DoubtPtr& doubt) { return doubt->serial; });
  written_.erase(std::ranges::unique(written_).begin(), written_.end());
  // Python handles signals on the thread that waits for the pass, so this one just lets it go.
  host::unless_interrupted([&] {
    translate_errors([&] {
      Runtime::get().device(device).flags.summarise(written_);
      Runtime::get().device(device).flags.reset(runtime::current_recorder());
    });
    written_.clear();
    doubt_ = nullptr;
    cut_all(recorder);
  });
}

void begin_optimizer_step(DoubtPtr gradients, std::vector<DoubtPtr> parts, bool are_known_to_pass) {
  std::ranges::sort(parts);
  step = {std::move(gradients), std::move(parts), Runtime::get().errors.reports(),
          are_known_to_pass};
  phase = Phase::InStep;
}

void end_optimizer_step() {
  step = {};
  phase = Phase::AfterStep;
}

bool in_optimizer_step() { return phase == Phase::InStep; }

bool is_part_of_step(const DoubtPtr& doubt) {
  return in_optimizer_step() && std::ranges::binary_search(step.parts, doubt);
}

bool is_known_to_pass(const DoubtPtr& doubt) {
  return in_optimizer_step() && step.are_known_to_pass && doubt == step.gradients;
}

DoubtPtr doubt_of_step() {
  if (phase == Phase::Elsewhere) return nullptr;
  if (phase == Phase::InStep && step.reports == Runtime::get().errors.reports())
    return step.gradients;
  // The training step ends here and not with the optimiser's, since a second optimiser may follow.
  Runtime::get().errors.end_step(runtime::current_recorder());
  step = {};
  phase = Phase::Elsewhere;
  return nullptr;
}

void forget_failed_gradient(runtime::Slot& updated) {
  const uint64_t reports = Runtime::get().errors.reports();
  if (reports == 0) return;
  const auto node = torch::autograd::get_current_node();
  const DoubtPtr doubt = updated.doubt();
  if (!doubt || doubt->reports == reports ||
      dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get()) == nullptr)
    return;
  const auto was_raised = [](const runtime::Finding& finding) {
    return finding.spoils && finding.fault->reported_at != 0;
  };
  if (std::ranges::any_of(resolve(doubt), was_raised)) updated.set({});
}

}  // namespace tpu::device
