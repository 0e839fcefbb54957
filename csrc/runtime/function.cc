#include "runtime/function.h"

#include <unordered_map>

#include "diagnostics/metrics.h"
#include "host/interrupt.h"
#include "runtime/buffer.h"
#include "runtime/executors/dry_run.h"
#include "runtime/invocation.h"
#include "shapes/close.h"
#include "support/error.h"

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

}  // namespace

Value Function::placeholder(ir::DType dtype, const ir::Dims& shape) {
  return make_data(nullptr, dtype, shape, {});
}

Function::Function(int device, std::vector<Value> placeholders,
                   const std::vector<bool>& overwritten, std::vector<Value> results,
                   Capture& capture, pjrt::Options flags)
    : device_(device), flags_(std::move(flags)) {
  std::vector<Value> outputs = results;
  outputs.insert(outputs.end(), capture.assertions.begin(), capture.assertions.end());
  const shapes::Trace& trace = trace_.emplace(std::move(outputs));
  for (const Value& result : results) output_of_.push_back(trace.output_index(result.node()));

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
  for (Capture::Key& key : capture.keys) {
    keys_.push_back({words.of(key.low.node()), words.of(key.high.node()), std::move(key.next)});
  }
}

void Function::call(const std::vector<Slot*>& arguments, const std::vector<Slot*>& results) const {
  for (const Slot* result : results) result->require_writable();
  std::vector<uint32_t> scalars = scalars_;
  for (const Key& key : keys_) {
    const uint64_t bits = key.next();
    if (key.low >= 0) scalars[key.low] = static_cast<uint32_t>(bits);
    if (key.high >= 0) scalars[key.high] = static_cast<uint32_t>(bits >> 32);
  }
  if (trace_->outputs().empty()) return;
  interruptibly([&] {
    const std::scoped_lock lock(launch_mutex());
    std::vector<Value> held;
    std::vector<const Node*> inputs;
    held.reserve(argument_of_.size());
    for (const int64_t argument : argument_of_) {
      const Node* expected = &(*trace_)[trace_->inputs()[inputs.size()]];
      const Value& input =
          held.emplace_back(argument < 0 ? Value(expected) : arguments[argument]->get());
      TPU_REQUIRE(input && is_ready(input) && input.dtype() == expected->dtype &&
                      input.shape() == expected->shape,
                  "another thread wrote to an input of a compiled graph while it was being called");
      inputs.push_back(input.node());
    }
    DryRun* dry_run = DryRun::current();
    std::optional<Invocation> invocation;
    if (dry_run == nullptr)
      invocation.emplace(device_, *trace_, inputs, donatable_, scalars, flags_);

    const PendingSlots slots(device_);
    std::vector<bool> donatable = donatable_;
    for (size_t i = 0; i < inputs.size(); ++i) {
      // One reference is the slot's, and one is `held`.
      if (donatable[i] && inputs[i]->references > 2) donatable[i] = false;
    }
    const std::vector<Value> outputs =
        invocation ? invocation->launch(donatable)
                   : dry_run->launch(device_, *trace_, inputs, donatable, flags_);
    for (size_t i = 0; i < results.size(); ++i) slots.set(*results[i], outputs[output_of_[i]]);
  });
  deliver_reports();
}

}  // namespace tpu::runtime
