#include "runtime/executors/invocation.h"

#include "runtime/transfer.h"

namespace tpu::runtime {

using ir::Node;
using ir::Value;

Invocation::Invocation(Runtime& runtime, const Request& request)
    : interruptibility_(host::Interruptibility::current() && request.trace.collectives().empty()),
      runtime_(runtime),
      device_(request.device),
      trace_(request.trace),
      request_(request),
      selection_(select()) {
  const std::vector<ir::Dims>& shapes = selection_.program->parameter_shapes;
  arguments_.reserve(shapes.size());
  allocations_.reserve(shapes.size());
  for (const Node* input : request.inputs) {
    allocations_.push_back(padded_as(input, shapes[arguments_.size()]));
    arguments_.push_back(allocations_.back()->buffer().get());
  }
  std::vector<uint32_t> words = request.scalars;
  words.insert(words.end(), selection_.symbol_values.begin(), selection_.symbol_values.end());
  if (!words.empty()) {
    scalars_ = upload_words(device_, words);
    arguments_.push_back(scalars_.get());
  }
  device_.queue.make_room();
  require_memory();
}

programs::Selection Invocation::select() const {
  if (trace_.collectives().empty())
    return runtime_.selector().select(trace_, request_.donatable, request_.flags);
  return runtime_.agreement.select(trace_, request_.donatable, request_.flags,
                                   runtime_.backend().platform->capabilities().has_interconnect,
                                   runtime_.cache());
}

void Invocation::require_memory() const {
  const programs::Program& program = *selection_.program;
  const auto bytes = [&](int64_t result) {
    return ir::product(program.result_shapes[result]) * width(trace_.outputs()[result].dtype());
  };
  int64_t needed = program.temporary_bytes;
  for (int64_t result = 0; result < std::ssize(trace_.outputs()); ++result) needed += bytes(result);
  for (const int64_t result : program.donations) needed -= result < 0 ? 0 : bytes(result);
  runtime_.backend().platform->require_memory(needed, [this] {
    if (const LaunchPtr newest = device_.queue.newest()) newest->await();
  });
}

std::vector<Value> Invocation::launch(const std::vector<bool>& donatable) {
  const programs::ProgramPtr& program = selection_.program;
  std::vector<int64_t> donated, kept;
  for (int64_t i = 0; i < std::ssize(donatable); ++i) {
    if (program->donations[i] >= 0) (donatable[i] ? donated : kept).push_back(i);
  }
  auto [buffers, done] =
      runtime_.runner.execute(*program, device_, arguments_, kept, selection_.launch_id);
  diagnostics::Metrics& metrics = runtime_.diagnostics.metrics;
  ++metrics.executions;
  if (!selection_.symbol_values.empty()) ++metrics.padded_executions;
  metrics.collectives += std::ssize(trace_.collectives());
  allocations_.clear();
  for (const int64_t i : donated) data_of(request_.inputs[i]).set_allocation(nullptr);

  pjrt::Buffer flags = trace_.checks().empty() ? pjrt::Buffer() : std::move(buffers.back());
  const auto launched = std::make_shared<Launch>(program, std::move(done), std::move(flags),
                                                 nodes_at(trace_, trace_.checks()));
  device_.queue.push(launched);
  if (!trace_.collectives().empty() &&
      !runtime_.backend().platform->capabilities().has_interconnect) {
    runtime_.agreement.yield_to([launch = std::weak_ptr(launched)] {
      if (const LaunchPtr running = launch.lock()) running->settle();
    });
  }
  std::vector<PendingChecks> pending_checks = checks_of_outputs(launched);
  std::vector<Value> results;
  results.reserve(trace_.outputs().size());
  for (const Value& output : trace_.outputs()) {
    const size_t i = results.size();
    results.push_back(
        make_data(std::make_shared<Allocation>(std::move(buffers[i]), device_, output.dtype(),
                                               program->result_shapes[i]),
                  output.dtype(), output.shape(), std::move(pending_checks[i])));
  }
  device_.memory.borrow(program->temporary_bytes);
  return results;
}

// The checks that each output depends on: this launch's, and those its inputs still wait for.
std::vector<PendingChecks> Invocation::checks_of_outputs(const LaunchPtr& launch) const {
  PendingChecks all;
  std::vector<uint64_t> bits(trace_.size());
  const auto pending = [&](int32_t position, const PendingCheck& source) {
    const auto index = static_cast<size_t>(std::ranges::find(all, source) - all.begin());
    if (index == all.size()) all.push_back(source);
    // Checks beyond 63 share a bit, so one may spoil an output that only needs another.
    bits[position] |= uint64_t{1} << std::min<size_t>(index, 63);
  };
  for (size_t i = 0; i < request_.inputs.size(); ++i) {
    for (const PendingCheck& inherited : data_of(request_.inputs[i]).pending_checks) {
      if (inherited.launch->may_violate(inherited.check)) pending(trace_.inputs()[i], inherited);
    }
  }
  for (size_t i = 0; i < trace_.checks().size(); ++i) pending(trace_.checks()[i], {launch, i});

  std::vector<PendingChecks> pending_checks(trace_.outputs().size());
  if (all.empty()) return pending_checks;
  for (int32_t at = 0; at < trace_.size(); ++at) {
    for (const int32_t operand : trace_.operands(at)) bits[at] |= bits[operand];
  }
  for (size_t output = 0; output < pending_checks.size(); ++output) {
    const uint64_t own = bits[trace_.output_positions()[output]];
    bool violated = false;
    for (size_t i = 0; i < all.size() && own != 0 && !violated; ++i) {
      if ((own >> std::min<size_t>(i, 63) & 1) == 0) continue;
      pending_checks[output].push_back(all[i]);
      // One certain error is enough, and keeps the list from growing step after step.
      violated = all[i].launch->violates(all[i].check);
    }
  }
  return pending_checks;
}

}  // namespace tpu::runtime
