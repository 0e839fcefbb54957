#include "runtime/cut.h"

#include <list>
#include <unordered_set>

#include "diagnostics/metrics.h"
#include "diagnostics/timeline.h"
#include "host/interrupt.h"
#include "runtime/backend.h"
#include "runtime/buffer.h"
#include "runtime/cut_policy.h"
#include "runtime/executors/capture.h"
#include "runtime/executors/dry_run.h"
#include "runtime/invocation.h"
#include "runtime/slot.h"
#include "shapes/close.h"

namespace tpu::runtime {
namespace {

using ir::Node;
using ir::Value;
using shapes::Trace;

std::atomic<EagerMode>& mode() {
  static std::atomic<EagerMode> current{settings::eager_mode()};
  return current;
}

// Needs the launch lock.
std::list<Slot>& assertions() {
  static auto& slots = *new std::list<Slot>;
  return slots;
}

// Runs the pending nodes that are in `only`, or all of them. Needs the launch lock.
void launch(int device, const std::unordered_set<const Node*>* only) {
  std::optional<PendingSlots> slots(std::in_place, device);
  std::vector<const Node*> holders = slots->nodes();
  if (only != nullptr)
    std::erase_if(holders, [&](const Node* node) { return !only->contains(node); });
  if (holders.empty()) return;
  const Trace trace(std::vector<Value>(holders.begin(), holders.end()));
  const std::vector<const Node*> inputs = nodes_at(trace, trace.inputs());
  const std::vector<bool> donatable =
      only == nullptr ? trace.find_donatable(holders) : std::vector<bool>(inputs.size());
  const uint64_t activity = PendingSlots::activity();
  slots.reset();

  std::vector<Value> results;
  if (DryRun* dry_run = DryRun::current()) {
    results = dry_run->launch(device, trace, inputs, donatable, {});
    slots.emplace(device);
  } else {
    // Other threads go on recording while this compiles and waits.
    Invocation invocation(device, trace, inputs, donatable, shapes::pack_scalars(trace));
    slots.emplace(device);
    results = invocation.launch(
        PendingSlots::activity() == activity ? donatable : trace.find_donatable(slots->nodes()));
  }
  slots->resolve([&](const Node* node) {
    const int32_t index = trace.output_index(node);
    return index < 0 ? nullptr : &results[index];
  });
  slots.reset();
}

// The other ranks would not join in a second attempt at a collective. Gives whether there was one.
bool spoil_collectives(int device, const std::exception_ptr& failure) {
  PendingSlots slots(device);
  ir::Graph pending;
  for (const Node* node : slots.nodes()) pending.results.emplace_back(node);
  std::unordered_set<const Node*> spoiled;
  for (const Node* node : ir::topological_order(pending)) {
    const auto is_spoiled = [&](const Value& operand) { return spoiled.contains(operand.node()); };
    if (node->op == ir::Op::Collective || std::ranges::any_of(node->operands, is_spoiled))
      spoiled.insert(node);
  }
  for (const Value& output : pending.results) {
    if (spoiled.contains(output.node())) slots.spoil(output.node(), failure);
  }
  return !spoiled.empty();
}

// After a failure, halves the outputs until those at fault stand alone. Every attempt is a
// compile, so past a budget whole groups are set aside.
void salvage(int device) {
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
      for (const Value& output : group) PendingSlots(device).set_aside(output.node());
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

void launch_all(int device) {
  const std::scoped_lock lock(launch_mutex());
  if (const auto [ops, since] = CutPolicy::of(device).reset(); since != 0)
    timeline::add(
        {timeline::Track::Recording, str("record ", ops, " ops"), device, since, timeline::now()});
  std::list<Slot> due;
  std::list<Slot>& all = assertions();
  for (auto slot = all.begin(); slot != all.end();) {
    slot->device() == device ? due.splice(due.end(), all, slot++) : void(++slot);
  }
  try {
    launch(device, nullptr);
  } catch (const Interrupted&) {
    all.splice(all.begin(), due);
    throw;
  } catch (const std::exception&) {
    const Interruptibility never(false);
    // Without its collectives, the rest may well run at the next cut.
    if (!spoil_collectives(device, std::current_exception())) salvage(device);
    throw;
  }
}

}  // namespace

void cut(int device) {
  require_not_forked();
  Capture::forbid_read();
  interruptibly([device] { launch_all(device); });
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

void run_unused(int device, Value value) {
  if (Capture* capture = Capture::current()) return capture->assertions.push_back(std::move(value));
  const std::scoped_lock lock(launch_mutex());
  assertions().emplace_back(device).set(std::move(value));
}

void finish_op(int device, uint32_t op) {
  if (Capture::current() != nullptr) return;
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
