#include "runtime/invocation.h"

#include "collectives/agreement.h"
#include "diagnostics/metrics.h"
#include "host/machine.h"
#include "platform/cpu/block_cache.h"
#include "runtime/backend.h"
#include "runtime/buffer.h"

namespace tpu::runtime {

using ir::Node;
using ir::Value;
using shapes::Trace;

namespace {

// The CPU plugin allocates once a program has its inputs. A failure would then take those with it,
// if the system did not kill the process first.
void require_host_memory(int device, const Program& program, const Trace& trace) {
  constexpr int64_t kNegligibleBytes = 256 << 20;
  const auto bytes = [&](int64_t result) {
    return ir::product(program.result_shapes[result]) * width(trace.outputs()[result].dtype());
  };
  int64_t needed = program.temporary_bytes;
  for (int64_t result = 0; result < std::ssize(trace.outputs()); ++result) needed += bytes(result);
  for (const int64_t result : program.donations) needed -= result < 0 ? 0 : bytes(result);
  const auto free_bytes = [] {
    const HostMemory memory = host_memory();
    return memory.total == 0 ? INT64_MAX : memory.available + memory.free_swap;
  };
  if (needed <= kNegligibleBytes || needed <= free_bytes()) return;
  if (const LaunchPtr newest = LaunchQueue::of(device).newest()) newest->await();
  release_cached_blocks();
  if (const int64_t free = free_bytes(); needed > free) {
    throw Error(ErrorKind::OutOfMemory,
                str("device \"tpu\" is out of memory: a program needs ", needed >> 20,
                    " MB more, and the host has ", free >> 20, " MB free"));
  }
}

}  // namespace

std::vector<const Node*> nodes_at(const Trace& trace, const std::vector<int32_t>& positions) {
  std::vector<const Node*> nodes;
  nodes.reserve(positions.size());
  for (const int32_t position : positions) nodes.push_back(&trace[position]);
  return nodes;
}

Invocation::Invocation(int device, const Trace& trace, const std::vector<const Node*>& inputs,
                       const std::vector<bool>& donatable, std::vector<uint32_t> scalars,
                       const pjrt::Options& flags)
    : interruptibility_(Interruptibility::current() && trace.collectives().empty()),
      device_(device),
      trace_(trace),
      inputs_(inputs),
      choice_(trace.collectives().empty() ? ProgramSelector::get().choose(trace, donatable, flags)
                                          : choose_in_lockstep(trace, donatable, flags)) {
  const std::vector<ir::Dims>& shapes = choice_.program->parameter_shapes;
  arguments_.reserve(shapes.size());
  for (const Node* input : inputs) {
    const ir::Dims& expected = shapes[arguments_.size()];
    if (data_of(input).allocation->shape() != expected) repad(input, expected);
    allocations_.push_back(data_of(input).allocation);
    arguments_.push_back(allocations_.back()->buffer().get());
  }
  scalars.insert(scalars.end(), choice_.symbol_values.begin(), choice_.symbol_values.end());
  if (!scalars.empty()) {
    scalars_ = upload_words(device, scalars);
    arguments_.push_back(scalars_.get());
  }
  LaunchQueue::of(device).make_room();
  if (Backend::get().target().platform == target::Platform::Cpu)
    require_host_memory(device, *choice_.program, trace);
}

std::vector<Value> Invocation::launch(const std::vector<bool>& donatable) {
  const ProgramPtr& program = choice_.program;
  std::vector<int64_t> donated, kept;
  for (int64_t i = 0; i < std::ssize(donatable); ++i) {
    if (program->donations[i] >= 0) (donatable[i] ? donated : kept).push_back(i);
  }
  auto [buffers, done] = program->execute(device_, arguments_, kept, choice_.launch_id);
  if (!choice_.symbol_values.empty()) ++metrics().padded_executions;
  allocations_.clear();
  for (const int64_t i : donated) data_of(inputs_[i]).allocation = nullptr;

  pjrt::Buffer flags = trace_.checks().empty() ? pjrt::Buffer() : std::move(buffers.back());
  const auto launched = std::make_shared<Launch>(program, std::move(done), std::move(flags),
                                                 nodes_at(trace_, trace_.checks()));
  LaunchQueue::of(device_).push(launched);
  if (!trace_.collectives().empty()) note_lockstep_launch(launched);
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
  MemoryUse::of(device_).borrow(program->temporary_bytes);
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
  for (size_t i = 0; i < inputs_.size(); ++i) {
    for (const PendingCheck& inherited : data_of(inputs_[i]).pending_checks) {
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
