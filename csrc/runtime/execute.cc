#include "runtime/execute.h"

#include <unordered_set>

#include "ir/close.h"
#include "runtime/backend.h"
#include "runtime/chooser.h"
#include "runtime/cut_policy.h"
#include "runtime/data.h"
#include "runtime/metrics.h"
#include "runtime/slot.h"

namespace tpu::runtime {
namespace {

using ir::Node;
using ir::Trace;
using ir::Value;

std::atomic<EagerMode>& mode() {
  static std::atomic<EagerMode> current{settings::eager_mode()};
  return current;
}

// The checks that each output depends on: this launch's, and those its inputs still wait for.
std::vector<Doubts> trace_doubts(const Trace& trace, const LaunchPtr& launch) {
  Doubts all;
  std::vector<uint64_t> bits(trace.nodes().size());
  const auto doubt = [&](const Node* node, const Doubt& source) {
    const auto index = static_cast<size_t>(std::ranges::find(all, source) - all.begin());
    if (index == all.size()) all.push_back(source);
    // Checks beyond 63 share a bit, so one may spoil an output that only needs another.
    bits[Trace::position(node)] |= uint64_t{1} << std::min<size_t>(index, 63);
  };
  for (const Node* input : trace.inputs()) {
    for (const Doubt& inherited : data_of(input).doubts) {
      if (inherited.launch->may_violate(inherited.check)) doubt(input, inherited);
    }
  }
  for (size_t i = 0; i < trace.checks().size(); ++i) doubt(trace.checks()[i], {launch, i});

  std::vector<Doubts> doubts(trace.outputs().size());
  if (all.empty()) return doubts;
  for (const Node* node : trace.nodes()) {
    uint64_t& own = bits[Trace::position(node)];
    for (const Value& operand : node->operands) own |= bits[Trace::position(operand.node())];
  }
  for (size_t output = 0; output < doubts.size(); ++output) {
    const uint64_t own = bits[Trace::position(trace.outputs()[output].node())];
    bool violated = false;
    for (size_t i = 0; i < all.size() && own != 0 && !violated; ++i) {
      if ((own >> std::min<size_t>(i, 63) & 1) == 0) continue;
      doubts[output].push_back(all[i]);
      // One certain error is enough, and keeps the list from growing step after step.
      violated = all[i].launch->violates(all[i].check);
    }
  }
  return doubts;
}

// Runs the pending nodes that are in `only`, or all of them. Needs the launch lock.
void launch(int device, const std::unordered_set<const Node*>* only) {
  std::optional<PendingSlots> slots(std::in_place, device);
  std::vector<const Node*> holders = slots->nodes();
  if (only != nullptr)
    std::erase_if(holders, [&](const Node* node) { return !only->contains(node); });
  if (holders.empty()) return;
  const Trace trace(holders, /*donate=*/only == nullptr);
  const uint64_t activity = PendingSlots::activity();
  slots.reset();

  // Other threads go on recording while this compiles and waits.
  const auto [program, symbol_values] = Chooser::get().choose(trace);
  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(program->parameter_shapes.size());
  for (const Node* input : trace.inputs()) {
    const ir::Dims& expected = program->parameter_shapes[arguments.size()];
    if (data_of(input).allocation->shape() != expected) repad(input, expected);
    arguments.push_back(data_of(input).allocation->buffer().get());
  }
  pjrt::Buffer scalars;
  if (const auto words = ir::pack_scalars(trace, symbol_values); !words.empty()) {
    scalars = upload_words(device, words);
    arguments.push_back(scalars.get());
  }
  LaunchQueue::of(device).make_room();

  slots.emplace(device);
  const std::vector<bool> donatable = PendingSlots::activity() == activity
                                          ? trace.donatable()
                                          : trace.find_donatable(slots->nodes());
  std::vector<int64_t> donated, kept;
  for (int64_t i = 0; i < std::ssize(donatable); ++i) {
    if (program->donations[i] >= 0) (donatable[i] ? donated : kept).push_back(i);
  }
  auto [buffers, done] = program->executable.execute(Backend::get().device(device), arguments,
                                                     program->result_shapes.size(), kept);
  ++metrics().executions;
  if (!symbol_values.empty()) ++metrics().padded_executions;
  for (const int64_t i : donated) data_of(trace.inputs()[i]).allocation = nullptr;

  pjrt::Buffer flags = trace.checks().empty() ? pjrt::Buffer() : std::move(buffers.back());
  const auto launched =
      std::make_shared<Launch>(program, std::move(done), std::move(flags), trace.checks());
  LaunchQueue::of(device).push(launched);
  std::vector<Doubts> doubts = trace_doubts(trace, launched);
  std::vector<Value> results;
  results.reserve(trace.outputs().size());
  for (const Value& output : trace.outputs()) {
    const size_t i = results.size();
    results.push_back(
        make_data(std::make_shared<Allocation>(std::move(buffers[i]), device, output.dtype(),
                                               program->result_shapes[i]),
                  output.dtype(), output.shape(), std::move(doubts[i])));
  }
  MemoryUse::of(device).borrow(program->temporary_bytes);
  slots->resolve([&](const Node* node) {
    const int32_t index = trace.output_index(node);
    return index < 0 ? nullptr : &results[index];
  });
  slots.reset();
}

// After a failure, halves the outputs until those at fault stand alone. Every attempt is a
// compile, so past a budget whole groups are given up.
void salvage(int device, const std::exception_ptr& failure) {
  int attempts_left = 24;
  std::vector<Value> outputs;
  {
    const PendingSlots slots(device);
    for (const Node* node : slots.nodes()) outputs.emplace_back(node);
  }
  std::deque<std::span<const Value>> failed{outputs};
  for (; !failed.empty(); failed.pop_front()) {
    const std::span<const Value> group = failed.front();
    if (group.size() <= 1 || attempts_left <= 0) {
      for (const Value& output : group) PendingSlots(device).spoil(output.node(), failure);
      continue;
    }
    for (const auto half : {group.first(group.size() / 2), group.subspan(group.size() / 2)}) {
      std::unordered_set<const Node*> only;
      for (const Value& output : half) only.insert(output.node());
      try {
        --attempts_left;
        launch(device, &only);
      } catch (const std::exception&) {
        failed.push_back(half);
      }
    }
  }
}

}  // namespace

void cut(int device) {
  require_not_forked();
  {
    const std::scoped_lock lock(launch_mutex());
    CutPolicy::of(device).reset();
    try {
      launch(device, nullptr);
    } catch (const std::exception&) {
      salvage(device, std::current_exception());
      throw;
    }
  }
  deliver_reports();
}

void synchronize(int device) {
  cut(device);
  LaunchQueue::of(device).drain();
}

bool is_idle(int device) {
  cut(device);
  const LaunchPtr newest = LaunchQueue::of(device).newest();
  return !newest || newest->finished();
}

void finish_op(int device, uint32_t op) {
  const EagerMode current = eager_mode();
  if (current == EagerMode::DeferNeverAndLaunchBlocking) {
    synchronize(device);
  } else if (current == EagerMode::DeferNever || CutPolicy::of(device).record_op(op)) {
    cut(device);
  }
}

EagerMode eager_mode() { return mode().load(std::memory_order_relaxed); }

void set_eager_mode(EagerMode new_mode) { mode() = new_mode; }

}  // namespace tpu::runtime
