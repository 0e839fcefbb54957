#include "runtime/executors/invocation.h"

#include <bit>

#include "runtime/collective.h"
#include "runtime/repadding.h"
#include "runtime/transfer.h"

namespace tpu::runtime {

using ir::Value;

Invocation::Invocation(Runtime& runtime, const Request& request)
    : interruptibility_(host::Interruptibility::current() && request.trace.collectives().empty()),
      runtime_(runtime),
      device_(request.device),
      trace_(request.trace),
      request_(request),
      selection_(select()),
      program_(*selection_.program),
      inputs_(padded_as(request.inputs, program_.inputs, program_.is_new.exchange(false))),
      steps_(std::make_shared<StepLaunches>(device_, selection_, request.scalars)) {
  // This sends what is still on the host. It throws for a stand-in, before anything is launched.
  steps_->inputs.reserve(inputs_.size());
  for (const AllocationPtr& input : inputs_) steps_->inputs.push_back(input->shared_buffer());
  for (size_t i = 0; i < selection_.fitted_inputs.size(); ++i) {
    Data& data = data_of(request.inputs[i]);
    if (selection_.fitted_inputs[i] != 0 && data.allocation() == inputs_[i])
      data.fitted_axes = selection_.fitted_inputs[i];
  }
  device_.queue.make_room();
  require_memory();
  hands_over_ = should_hand_over();
  if (!hands_over_) device_.launcher.await();
}

programs::Selection Invocation::select() const {
  if (trace_.collectives().empty())
    return runtime_.selector().select({trace_, request_.donatable, request_.flags,
                                       request_.is_replay, [this] { return padding_of_inputs(); }});
  if (request_.agreed != nullptr) return *request_.agreed;
  return agree(trace_, request_.donatable, request_.flags, /*is_promised=*/true, request_.is_replay)
      .value_or(programs::Selection());
}

programs::ProgramSelector::Inputs Invocation::padding_of_inputs() const {
  programs::ProgramSelector::Inputs inputs;
  for (size_t i = 0; i < request_.inputs.size(); ++i) {
    const Data& data = data_of(request_.inputs[i]);
    const AllocationPtr allocation = data.allocation();
    if (allocation->shape() != request_.inputs[i]->shape && !data.elements())
      inputs.are_padded = true;
    for (uint32_t axes = data.fitted_axes; axes != 0; axes &= axes - 1) {
      const int axis = std::countr_zero(axes);
      inputs.fitted.push_back(
          {trace_.first_number(trace_.inputs()[i]) + axis, allocation->shape()[axis]});
    }
  }
  return inputs;
}

void Invocation::require_memory() const {
  runtime::require_memory(device_, program_.peak_bytes);
  // The plugin refuses one block safely. But it cannot know that several belong together.
  if (program_.schedule.steps.size() > 1) require_room(device_, program_.peak_bytes);
}

// If the launcher fails, the outputs are lost, as when the device does. So it gets only programs
// that have been launched before, and for which there is plenty of room.
bool Invocation::should_hand_over() const {
  const bool would_wait =
      program_.schedule.steps.size() > kMostLaunchesInFlight || device_.launcher.is_busy();
  return would_wait && program_.was_launched && trace_.collectives().empty() &&
         program_.peak_bytes + program_.peak_bytes / 4 <= free_bytes(device_);
}

void Invocation::give_up(const std::vector<int32_t>& overwritten) {
  for (const int32_t input : overwritten) data_of(request_.inputs[input]).set_allocation(nullptr);
  inputs_.clear();
}

void Invocation::launch_here() {
  // Another thread may have handed over a program that reads what this one now overwrites.
  device_.launcher.await();
  try {
    steps_->run();
    program_.was_launched = true;
  } catch (const std::exception&) {
    if (steps_->overwritten_inputs(steps_->parts.size()).empty()) throw;
    failure = std::current_exception();
  }
  give_up(steps_->overwritten_inputs(steps_->parts.size()));
  runtime_.diagnostics.metrics.launches += std::ssize(steps_->parts);
  launched = std::make_shared<Launch>(selection_.program, nodes_at(trace_, trace_.checks()));
  launched->issue(std::move(steps_->parts));
  device_.queue.push(launched);
  if (steps_->has_taken_turn()) {
    runtime_.agreement.yield_to([launch = std::weak_ptr(launched)] {
      if (const LaunchPtr running = launch.lock()) running->settle();
    });
  }
}

void Invocation::hand_over() {
  give_up(steps_->overwritten_inputs(program_.schedule.steps.size()));
  runtime_.diagnostics.metrics.launches += std::ssize(program_.schedule.steps);
  launched = std::make_shared<Launch>(selection_.program, nodes_at(trace_, trace_.checks()));
  device_.launcher.submit([steps = std::move(steps_), launch = launched]() mutable {
    std::exception_ptr error;
    try {
      steps->run();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    // Whoever waits for the launch may then count on its buffers being let go.
    std::vector<Launch::Part> parts = std::move(steps->parts);
    steps = nullptr;
    launch->issue(std::move(parts), error);
  });
  device_.queue.push(launched);
}

std::vector<Value> Invocation::launch(const std::vector<bool>& donatable) {
  steps_->donatable = donatable;
  std::vector<SharedBuffer> buffers = steps_->outputs;
  hands_over_ ? hand_over() : launch_here();
  diagnostics::Metrics& metrics = runtime_.diagnostics.metrics;
  ++metrics.executions;
  if (!selection_.symbol_values.empty()) ++metrics.padded_executions;
  metrics.collectives += std::ssize(trace_.collectives());

  const std::shared_future<void> promise =
      hands_over_ ? launched->issued() : std::shared_future<void>();
  std::vector<Value> results(buffers.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const Value& output = trace_.outputs()[i];
    if (!hands_over_ && !*buffers[i]) continue;
    results[i] = make_data(
        std::make_shared<Allocation>(std::move(buffers[i]), promise, device_, output.dtype(),
                                     program_.outputs[i].shape, output->origin),
        output.dtype(), output.shape(), Data::Source::Program, launched->number());
    if (!selection_.fitted_outputs.empty())
      data_of(results[i].node()).fitted_axes = selection_.fitted_outputs[i];
  }
  device_.memory.borrow(program_.temporary_bytes);
  return results;
}

}  // namespace tpu::runtime
