// Donation. A program may overwrite an input's buffer if nothing can read the old contents
// afterwards. That is so when the only ways to the input are the pending nodes that the program
// computes, and the only ways to those are the slots that will get its results. A trace finds such
// inputs by comparing each node's count of references with the ones that it can account for.
//
// Other threads go on recording while a cut compiles, and may take a reference from a claimed slot.
// So the first answer only chooses the program. Just before the launch the slots are closed to
// readers, and if any slot has been used meanwhile the answer is found again. An input that has
// stopped being donatable is passed as one to keep, which costs the program a copy of it.
#include "runtime/cut.h"

#include <unordered_set>

#include "host/interrupt.h"
#include "runtime/runtime.h"
#include "shapes/close.h"

namespace tpu::runtime {
namespace {

using ir::Node;
using ir::Value;
using Nodes = std::unordered_set<const Node*>;

// The nodes behind `values` that are a `source`, or depend on one.
Nodes depending_on(std::vector<Value> values, const std::function<bool(const Node*)>& is_source) {
  Nodes found;
  const auto is_found = [&](const Value& operand) { return found.contains(operand.node()); };
  const ir::Graph graph{.results = std::move(values)};
  for (const Node* node : ir::topological_order(graph)) {
    if (is_source(node) || std::ranges::any_of(node->operands, is_found)) found.insert(node);
  }
  return found;
}

bool is_collective(const Node* node) { return node->op == ir::Op::Collective; }

bool is_out_of_memory(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr && ours->kind() == ErrorKind::OutOfMemory;
}

class Cut {
 public:
  Cut(Device& device, Recorder recorder, Executor& executor)
      : device_(device), recorder_(recorder), executor_(executor) {}

  void run() {
    try {
      while (!launch(nullptr)) continue;
    } catch (const std::exception& error) {
      // Without its collectives, the rest may well run at the next cut.
      if (!spoil_collectives(std::current_exception())) {
        // Memory is short for all of it together, so there is no culprit to look for.
        is_out_of_memory(error) ? claim(nullptr).set_aside() : salvage();
      }
      device_.pending.drop_kept();
      throw;
    }
    device_.pending.drop_kept();
  }

  void run_checks() {
    const std::vector<Value> pending = device_.pending.values();
    const Nodes need_others = depending_on(pending, is_collective);
    Nodes checks;
    for (const Value& value : pending) {
      if (value->op == ir::Op::Check && !need_others.contains(value.node()))
        checks.insert(value.node());
    }
    launch(&checks);
  }

 private:
  // Of all that is pending, or of the nodes in `only`.
  Claim claim(const Nodes* only) const {
    if (only == nullptr) return {device_, recorder_, executor_.is_dry};
    return {device_, recorder_, executor_.is_dry,
            [only](const Node* node) { return only->contains(node); }};
  }

  // False if it has to begin again.
  bool launch(const Nodes* only) {
    Claim slots = claim(only);
    std::vector<Value> values = slots.take_values();
    if (values.empty()) return true;
    std::vector<const Node*> holders;
    holders.reserve(values.size());
    for (const Value& value : values) holders.push_back(value.node());
    const shapes::Trace trace(std::move(values));
    if (only == nullptr && adopt_other_users(nodes_at(trace, trace.collectives()))) return false;
    const std::vector<const Node*> inputs = nodes_at(trace, trace.inputs());
    std::vector<bool> donatable =
        only == nullptr ? trace.find_donatable(holders) : std::vector<bool>(inputs.size());

    const Request request{device_,
                          trace,
                          inputs,
                          donatable,
                          shapes::pack_scalars(trace),
                          Runtime::get().compiler_flags()};
    const std::unique_ptr<Prepared> prepared = executor_.prepare(request);
    slots.begin_launch(
        [&](const std::vector<const Node*>& held) { donatable = trace.find_donatable(held); });
    const std::vector<Value> results = prepared->launch(donatable);
    slots.resolve([&](const Node* node) {
      const int32_t check = trace.check_index(node);
      return check < 0 ? results[trace.output_index(node)]
                       : Verdict::of(prepared->launched, check, 1);
    });
    if (prepared->failure) std::rethrow_exception(prepared->failure);
    return true;
  }

  // Two threads may each compute a node that both need, but a collective must run only once. So
  // this cut also takes whatever else needs one of its collectives.
  bool adopt_other_users(const std::vector<const Node*>& collectives) {
    if (collectives.empty() || recorder_ == kEverybody) return false;
    const Nodes own(collectives.begin(), collectives.end());
    const Nodes users = depending_on(device_.pending.values(),
                                     [&](const Node* node) { return own.contains(node); });
    return device_.pending.hand_over(
        recorder_, [&](Recorder /*owner*/, const Node* node) { return users.contains(node); });
  }

  // The other ranks would not join in a second attempt at a collective. Gives whether there was
  // one.
  bool spoil_collectives(const std::exception_ptr& failure) {
    const host::Interruptibility never(false);
    const Nodes spoiled = depending_on(claim(nullptr).take_values(), is_collective);
    claim(&spoiled).spoil(failure);
    return !spoiled.empty();
  }

  // After a failure, halves the outputs until those at fault stand alone. Every attempt is a
  // compile, so past a budget whole groups are set aside. Ctrl-C leaves the rest pending.
  void salvage() {
    int attempts_left = 24;
    const auto nodes_of = [](std::span<const Value> group) {
      Nodes nodes;
      for (const Value& output : group) nodes.insert(output.node());
      return nodes;
    };
    const std::vector<Value> outputs = claim(nullptr).take_values();
    std::deque<std::span<const Value>> failed{outputs};
    for (; !failed.empty(); failed.pop_front()) {
      const std::span<const Value> group = failed.front();
      if (group.size() <= 1 || attempts_left <= 0) {
        const Nodes hopeless = nodes_of(group);
        claim(&hopeless).set_aside();
        continue;
      }
      for (const auto half : {group.first(group.size() / 2), group.subspan(group.size() / 2)}) {
        const Nodes only = nodes_of(half);
        try {
          --attempts_left;
          launch(&only);
        } catch (const std::exception&) {
          failed.push_back(half);
        }
      }
    }
  }

  Device& device_;
  Recorder recorder_;
  Executor& executor_;
};

}  // namespace

void cut(int index, Recorder recorder) {
  Runtime& runtime = Runtime::get();
  runtime.require_not_forked();
  Executor& executor = Executor::current();
  executor.require_values();
  Device& device = runtime.device(index);
  runtime.errors.tidy();
  host::interruptibly([&] {
    device.pending.await_claims(recorder);
    device.cut_policy.reset(recorder);
    device.flags.reset(recorder);
    // Real work may have become pending since the dry run began.
    if (executor.is_dry) Cut(device, recorder, runtime.runner).run();
    Cut(device, recorder, executor).run();
  });
  runtime.diagnostics.reports.deliver();
}

void cut_checks(int device) {
  Runtime& runtime = Runtime::get();
  Cut(runtime.device(device), kEverybody, runtime.runner).run_checks();
}

void synchronize(int device) {
  cut(device);
  Runtime::get().device(device).queue.drain();
  Runtime::get().errors.raise_unreported({device});
}

bool is_idle(int device) {
  cut(device);
  const LaunchPtr newest = Runtime::get().device(device).queue.newest();
  return !newest || newest->finished();
}

Value ready_value(Slot& slot) {
  while (true) {
    // A value in hand during the cut would keep its inputs from being donated.
    if (Value value = slot.get(); !value || is_ready(value)) return value;
    Executor::current().require_values();
    TPU_REQUIRE(!slot.is_captured(),
                "this tensor was made while a graph was being captured, so it has no values");
    cut(slot.device());
  }
}

void keep(int device, Value value) {
  Executor::current().keep(Runtime::get().device(device), std::move(value));
}

void finish_op(int device, const RecordedOp& op) {
  if (!Executor::current().runs_what_is_recorded) return;
  Runtime& runtime = Runtime::get();
  const EagerMode mode = runtime.eager_mode();
  if (mode == EagerMode::DeferNeverAndLaunchBlocking) {
    synchronize(device);
  } else if (mode == EagerMode::DeferNever ||
             runtime.device(device).cut_policy.record_op(current_recorder(), op)) {
    cut(device);
  }
}

void end_recorder(Recorder recorder) {
  Runtime& runtime = Runtime::get();
  for (int device = 0; device < kMostDevices && !runtime.in_bad_fork(); ++device) {
    runtime.device(device).pending.hand_over(
        kNobody, [&](Recorder owner, const Node* /*node*/) { return owner == recorder; });
    runtime.device(device).cut_policy.forget(recorder);
    runtime.device(device).flags.reset(recorder);
  }
  if (!runtime.in_bad_fork()) runtime.errors.end_recorder(recorder);
}

}  // namespace tpu::runtime
