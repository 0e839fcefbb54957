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
      made_(program_.schedule.register_count - request.inputs.size()) {
  // This sends what is still on the host. It throws for a stand-in, before anything is launched.
  for (const AllocationPtr& input : inputs_) input->buffer();
  for (size_t i = 0; i < selection_.fitted_inputs.size(); ++i) {
    Data& data = data_of(request.inputs[i]);
    if (selection_.fitted_inputs[i] != 0 && data.allocation() == inputs_[i])
      data.fitted_axes = selection_.fitted_inputs[i];
  }
  upload_scalars();
  device_.queue.make_room();
  require_memory();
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

void Invocation::upload_scalars() {
  std::vector<uint32_t> all = program_.schedule.constants, words;
  all.insert(all.end(), request_.scalars.begin(), request_.scalars.end());
  all.insert(all.end(), selection_.symbol_values.begin(), selection_.symbol_values.end());
  if (program_.schedule.steps.size() == 1) {
    words_.push_back(all.empty() ? nullptr
                                 : word_buffers_.emplace_back(upload_words(device_, all)).get());
    return;
  }
  std::unordered_map<Hash, PJRT_Buffer*> uploaded;
  for (const blocks::Schedule::Step& step : program_.schedule.steps) {
    words.clear();
    for (const int32_t word : step.words) words.push_back(all[word]);
    PJRT_Buffer*& buffer = uploaded[Hash().add_all(words)];
    if (buffer == nullptr && !words.empty())
      buffer = word_buffers_.emplace_back(upload_words(device_, words)).get();
    words_.push_back(buffer);
  }
}

void Invocation::require_memory() const {
  runtime::require_memory(device_, program_.peak_bytes);
  // The plugin refuses one block safely. But it cannot know that several belong together.
  if (program_.schedule.steps.size() > 1) require_room(device_, program_.peak_bytes);
}

// A block that failed has spoiled its turn, so an idle device begins with a new one.
std::shared_ptr<pjrt::Buffer> Invocation::next_turn() const {
  const LaunchPtr newest = device_.queue.newest();
  std::shared_ptr<pjrt::Buffer> turn = device_.turn;
  if (turn && (has_taken_turn_ || (newest && !newest->finished()))) return turn;
  runtime_.agreement.wait_for_hosts();
  return std::make_shared<pjrt::Buffer>(upload_words(device_, std::array{0U}));
}

void Invocation::launch_step(size_t index, const std::vector<bool>& donatable) {
  const blocks::Schedule::Step& step = program_.schedule.steps[index];
  const programs::Block& block = *program_.blocks[step.block];
  // Plugins make a launch wait while 32 are in flight, where Ctrl-C would not be noticed. Until an
  // input has been overwritten, the launches so far can simply be dropped.
  constexpr size_t kMostInFlight = 31;
  if (index >= kMostInFlight && !has_overwritten_inputs_)
    host::await(parts_[index - kMostInFlight].done);
  const auto input_count = static_cast<int32_t>(inputs_.size());
  std::vector<PJRT_Buffer*> arguments;
  std::vector<int64_t> kept, overwritten;
  arguments.reserve(block.parameters.size());
  for (const auto [source, is_last_use, may_donate] : step.arguments) {
    const bool is_input = source < input_count;
    if (block.donations[arguments.size()] >= 0) {
      const bool donates = may_donate && (!is_input || donatable[source]);
      if (!donates) kept.push_back(std::ssize(arguments));
      if (donates) overwritten.push_back(source);
    }
    arguments.push_back(is_input ? inputs_[source]->buffer().get()
                                 : made_[source - input_count].get());
  }
  if (words_[index] != nullptr) arguments.push_back(words_[index]);

  const bool takes_turn =
      block.has_collectives && !runtime_.backend().platform->capabilities().has_interconnect;
  const std::shared_ptr<pjrt::Buffer> turn = takes_turn ? next_turn() : nullptr;
  if (turn) arguments.push_back(turn->get());
  const int launch_id = block.has_collectives ? selection_.launch_id + static_cast<int>(index) : 0;
  auto [results, done] =
      runtime_.runner.execute(block, device_, arguments, kept, launch_id, takes_turn);
  if (turn) {
    device_.turn = std::make_shared<pjrt::Buffer>(std::move(results.back()));
    results.pop_back();
    has_taken_turn_ = true;
  }

  Launch::Part& part = parts_.emplace_back(Launch::Part{std::move(done)});
  part.donated.reserve(overwritten.size());
  for (const int64_t source : overwritten) {
    if (source >= input_count) {
      part.donated.push_back(std::move(made_[source - input_count]));
      continue;
    }
    data_of(request_.inputs[source]).set_allocation(nullptr);
    part.donated.push_back(Allocation::unwrap(std::move(inputs_[source])));
    has_overwritten_inputs_ = true;
  }
  // The plugin frees a buffer once the launches that use it have run.
  for (const blocks::Schedule::Argument& argument : step.arguments) {
    if (argument.is_last_use && argument.source >= input_count)
      made_[argument.source - input_count] = {};
  }
  for (size_t i = 0; i < step.results.size(); ++i) {
    if (step.results[i] >= 0) made_[step.results[i] - input_count] = std::move(results[i]);
  }
  if (!step.checks.empty()) part.flags = std::move(results.back());
}

std::vector<Value> Invocation::launch(const std::vector<bool>& donatable) {
  try {
    for (size_t step = 0; step < program_.schedule.steps.size(); ++step)
      launch_step(step, donatable);
  } catch (const std::exception&) {
    if (!has_overwritten_inputs_) throw;
    failure = std::current_exception();
  }
  inputs_.clear();
  diagnostics::Metrics& metrics = runtime_.diagnostics.metrics;
  ++metrics.executions;
  if (!selection_.symbol_values.empty()) ++metrics.padded_executions;
  metrics.collectives += std::ssize(trace_.collectives());

  launched = std::make_shared<Launch>(selection_.program, std::move(parts_),
                                      nodes_at(trace_, trace_.checks()));
  device_.queue.push(launched);
  if (has_taken_turn_) {
    runtime_.agreement.yield_to([launch = std::weak_ptr(launched)] {
      if (const LaunchPtr running = launch.lock()) running->settle();
    });
  }
  std::vector<Value> results(trace_.outputs().size());
  for (size_t i = 0; i < results.size(); ++i) {
    const Value& output = trace_.outputs()[i];
    if (!made_[i]) continue;
    results[i] =
        make_data(std::make_shared<Allocation>(std::move(made_[i]), device_, output.dtype(),
                                               program_.outputs[i].shape, output->origin),
                  output.dtype(), output.shape(), Data::Source::Program, launched->number());
    if (!selection_.fitted_outputs.empty())
      data_of(results[i].node()).fitted_axes = selection_.fitted_outputs[i];
  }
  device_.memory.borrow(program_.temporary_bytes);
  return results;
}

}  // namespace tpu::runtime
