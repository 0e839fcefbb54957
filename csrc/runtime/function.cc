#include "runtime/function.h"

#include <unordered_map>
#include <unordered_set>

#include "host/interrupt.h"
#include "ir/build/checks.h"
#include "ir/build/math.h"
#include "ir/graph.h"
#include "runtime/collective.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "shapes/close.h"

namespace tpu::runtime {
namespace {

using ir::Node;
using ir::Value;

class Places {
 public:
  void add(const Node* node, int64_t place) { places_[node] = place; }
  int64_t of(const Node* node) const {
    const auto found = places_.find(node);
    return found == places_.end() ? -1 : found->second;
  }

 private:
  std::unordered_map<const Node*, int64_t> places_;
};

// A kernel may write over its operand, so to keep the old contents would cost a copy of them.
bool comes_from_kernel(const Value& value) {
  const Node* node = value.node();
  while (node->op == ir::Op::Reshape || node->op == ir::Op::Result) node = node->operands[0].node();
  return node->op == ir::Op::Call;
}

// The partial updates that lead from its old contents to a result, if the graph reads in between.
std::vector<const Node*> steps_that_are_read(const Function::Result& result,
                                             const std::unordered_map<const Node*, int>& uses) {
  std::vector<const Node*> steps;
  bool is_read = false;
  for (const Node* node = result.value.node(); node != result.old.node();
       node = node->operands[0].node()) {
    if (node->op != ir::Op::Reshape && node->op != ir::Op::Update && node->op != ir::Op::Scatter)
      return {};
    is_read = is_read || uses.at(node) > 1;
    if (node->op != ir::Op::Reshape) steps.push_back(node);
  }
  return is_read ? steps : std::vector<const Node*>();
}

// Gives the results and then what is `kept`. Updates are dropped if `failed` is true, or if a check
// fails. But where the graph goes on to use the new contents, only the checks before them can
// count, as in eager mode; and it must use the guarded value, or both would need memory.
std::vector<Value> with_updates_dropped(const std::vector<Function::Result>& results,
                                        const std::vector<Value>& kept, Value failed) {
  ir::Graph graph;
  for (const auto& [value, old] : results) graph.results.push_back(value);
  graph.results.insert(graph.results.end(), kept.begin(), kept.end());
  if (std::ranges::none_of(results, [](const auto& result) { return bool(result.old); }))
    return graph.results;

  const auto uses = ir::count_uses(graph);
  std::unordered_map<const Node*, size_t> used_again;
  std::vector<bool> is_guarded(results.size());
  std::unordered_set<const Node*> partial;
  for (size_t i = 0; i < results.size(); ++i) {
    if (const auto steps = steps_that_are_read(results[i], uses); !steps.empty()) {
      partial.insert(steps.begin(), steps.end());
      is_guarded[i] = true;
      continue;
    }
    const Node* node = results[i].value.node();
    bool is_shared = uses.at(node) > 1;
    for (; node->op == ir::Op::Reshape; is_shared = is_shared || uses.at(node) > 1)
      node = node->operands[0].node();
    if (results[i].old && is_shared && !node->operands.empty())
      is_guarded[i] = used_again.emplace(node, i).second;
  }
  const auto guard = [&](const Node& node, const ir::Values& operands) {
    if (node.op == ir::Op::Check) failed = failed | operands[0];
    if (partial.contains(&node))
      return ir::unless(failed, with_operands(node, operands), operands[0]);
    const auto update = used_again.find(&node);
    if (update == used_again.end()) return Value();
    return ir::unless(failed, with_operands(node, operands), results[update->second].old);
  };
  graph = ir::rewrite(graph, guard, ir::Order::Recorded);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].old && !is_guarded[i])
      graph.results[i] = ir::unless(failed, graph.results[i], results[i].old);
  }
  return graph.results;
}

}  // namespace

Value Function::placeholder(ir::DType dtype, const ir::Dims& shape) {
  return make_data(nullptr, dtype, shape);
}

Function::Function(int device, std::vector<Value> placeholders,
                   const std::vector<bool>& overwritten, std::vector<Result> results,
                   Capture& capture, pjrt::Options flags, bool is_replay)
    : device_(device), flags_(std::move(flags)), is_replay_(is_replay) {
  const Value stop = ir::integer_scalar(0, ir::DType::U32);
  for (Result& result : results) {
    if (comes_from_kernel(result.value)) result.old = {};
    can_drop_.push_back(static_cast<bool>(result.old));
  }
  const std::vector<Value> outputs = with_updates_dropped(results, capture.kept, stop != 0);
  const shapes::Trace& trace = trace_.emplace(outputs);
  for (size_t i = 0; i < results.size(); ++i)
    output_of_.push_back(trace.output_index(outputs[i].node()));

  Places arguments, words;
  for (int64_t i = 0; i < std::ssize(placeholders); ++i) arguments.add(placeholders[i].node(), i);
  for (const Node* input : nodes_at(trace, trace.inputs())) {
    const int64_t argument = argument_of_.emplace_back(arguments.of(input));
    donatable_.push_back(argument >= 0 && overwritten[argument]);
  }

  scalars_ = shapes::pack_scalars(trace);
  int64_t word = 0;
  for (const Node* scalar : nodes_at(trace, trace.scalars()))
    words.add(scalar, std::exchange(word, word + width(scalar->dtype) / 4));
  stop_word_ = words.of(stop.node());
  for (Capture::Key& key : capture.keys) {
    keys_.push_back({words.of(key.low.node()), words.of(key.high.node()), std::move(key.next)});
  }
}

void Function::prepare() const {
  if (trace_->size() == 0 || !trace_->collectives().empty() || Executor::current().is_dry) return;
  Runtime& runtime = Runtime::get();
  host::interruptibly([&] {
    const auto unpadded = [] { return programs::ProgramSelector::Inputs(); };
    const pjrt::Options flags = runtime.compiler_flags(flags_);
    runtime.selector().select({*trace_, donatable_, flags, is_replay_, unpadded}).program->runs =
        INT64_MIN;
  });
  runtime.diagnostics.reports.deliver();
}

Function::Offer Function::offer() const {
  if (trace_->collectives().empty() || fusing()) return {};
  std::optional<programs::Selection> agreed =
      agree(*trace_, donatable_, Runtime::get().compiler_flags(flags_), /*is_promised=*/false);
  return {!agreed, std::move(agreed)};
}

DoubtPtr Function::call(const std::vector<Slot*>& arguments, const std::vector<Slot*>& results,
                        const DoubtPtr& doubt, const programs::Selection* agreed) const {
  Runtime& runtime = Runtime::get();
  for (const Slot* result : results) result->require_writable();
  std::vector<uint32_t> scalars = scalars_;
  for (const Key& key : keys_) {
    const uint64_t bits = key.next();
    if (key.low >= 0) scalars[key.low] = static_cast<uint32_t>(bits);
    if (key.high >= 0) scalars[key.high] = static_cast<uint32_t>(bits >> 32);
  }
  if (trace_->size() == 0) return doubt;
  if (stop_word_ >= 0) scalars[stop_word_] = stops(doubt, runtime.errors.reports()) ? 1 : 0;
  LaunchPtr launched;
  host::interruptibly([&] { launched = launch(arguments, results, scalars, agreed); });
  runtime.diagnostics.reports.deliver();
  const size_t checks = trace_->checks().size();
  return checks == 0 ? doubt
                     : runtime.errors.watch(device_, Verdict::of(launched, 0, checks), doubt);
}

LaunchPtr Function::launch(const std::vector<Slot*>& arguments, const std::vector<Slot*>& results,
                           const std::vector<uint32_t>& scalars,
                           const programs::Selection* agreed) const {
  std::vector<Value> held;
  std::vector<const Node*> inputs;
  // The slots of the donatable inputs, and the places of those.
  std::vector<Slot*> donors;
  std::vector<size_t> donated;
  held.reserve(argument_of_.size());
  inputs.reserve(argument_of_.size());
  for (const int64_t argument : argument_of_) {
    const size_t i = inputs.size();
    const Node* expected = &(*trace_)[trace_->inputs()[i]];
    const Value& input =
        held.emplace_back(argument < 0 ? Value(expected) : ready_value(*arguments[argument]));
    TPU_REQUIRE(input && input.dtype() == expected->dtype && input.shape() == expected->shape,
                "another thread wrote to an input of a compiled graph while it was being called");
    inputs.push_back(input.node());
    if (!donatable_[i]) continue;
    donors.push_back(arguments[argument]);
    donated.push_back(i);
  }
  Device& device = Runtime::get().device(device_);
  const Request request{device,     *trace_, inputs,
                        donatable_, scalars, Runtime::get().compiler_flags(flags_),
                        is_replay_, agreed};
  const std::unique_ptr<Prepared> prepared = Executor::current().prepare(request);

  Claim slots(device);
  std::vector<bool> donatable = donatable_;
  slots.begin_launch(donors, [&](size_t donor, const Node* node) {
    // One reference is the slot's, and one is `held`.
    donatable[donated[donor]] = node == inputs[donated[donor]] && node->references == 2;
  });
  const std::vector<Value> outputs = prepared->launch(donatable);
  std::vector<Value> values;
  values.reserve(results.size());
  for (const int64_t output : output_of_) values.push_back(outputs[output]);
  slots.resolve(results, std::move(values));
  if (prepared->failure) std::rethrow_exception(prepared->failure);
  return prepared->launched;
}

}  // namespace tpu::runtime
