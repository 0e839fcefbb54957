#include "runtime/executors/step_launches.h"

#include "host/interrupt.h"
#include "runtime/runtime.h"
#include "runtime/transfer.h"

namespace tpu::runtime {

using blocks::Schedule;

StepLaunches::StepLaunches(Device& device, const programs::Selection& selection,
                           const std::vector<uint32_t>& words)
    : outputs(selection.program->outputs.size()),
      device_(device),
      program_(selection.program),
      launch_id_(selection.launch_id),
      input_count_(static_cast<int32_t>(program_->inputs.size())),
      first_temporary_(input_count_ + static_cast<int32_t>(outputs.size())),
      temporaries_(program_->schedule.register_count - first_temporary_) {
  for (SharedBuffer& output : outputs) output = std::make_shared<pjrt::Buffer>();
  std::vector<uint32_t> all = program_->schedule.constants, own;
  all.insert(all.end(), words.begin(), words.end());
  all.insert(all.end(), selection.symbol_values.begin(), selection.symbol_values.end());
  if (program_->schedule.steps.size() == 1) {
    words_.push_back(all.empty() ? nullptr
                                 : word_buffers_.emplace_back(upload_words(device_, all)).get());
    return;
  }
  std::unordered_map<Hash, PJRT_Buffer*> uploaded;
  for (const Schedule::Step& step : program_->schedule.steps) {
    own.clear();
    for (const int32_t word : step.words) own.push_back(all[word]);
    PJRT_Buffer*& buffer = uploaded[Hash().add_all(own)];
    if (buffer == nullptr && !own.empty())
      buffer = word_buffers_.emplace_back(upload_words(device_, own)).get();
    words_.push_back(buffer);
  }
}

// If its block is one that overwrites that argument.
bool StepLaunches::donates(const Schedule::Argument& argument) const {
  return argument.may_donate && (argument.source >= input_count_ || donatable[argument.source]);
}

std::vector<int32_t> StepLaunches::overwritten_inputs(size_t steps) const {
  std::vector<int32_t> found;
  for (const Schedule::Step& step : std::span(program_->schedule.steps).first(steps)) {
    const std::vector<int64_t>& donations = program_->blocks[step.block]->donations;
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      const Schedule::Argument& argument = step.arguments[i];
      if (donations[i] >= 0 && argument.source < input_count_ && donates(argument))
        found.push_back(argument.source);
    }
  }
  return found;
}

pjrt::Buffer& StepLaunches::buffer_of(int32_t source) {
  if (source >= first_temporary_) return temporaries_[source - first_temporary_];
  return source < input_count_ ? *inputs[source] : *outputs[source - input_count_];
}

// A block that failed has spoiled its turn, so an idle device begins with a new one.
std::shared_ptr<pjrt::Buffer> StepLaunches::next_turn() const {
  const LaunchPtr newest = device_.queue.newest();
  std::shared_ptr<pjrt::Buffer> turn = device_.turn;
  if (turn && (has_taken_turn_ || (newest && !newest->finished()))) return turn;
  Runtime::get().agreement.wait_for_hosts();
  return std::make_shared<pjrt::Buffer>(upload_words(device_, std::array{0U}));
}

void StepLaunches::launch_step(size_t index) {
  Runtime& runtime = Runtime::get();
  const Schedule::Step& step = program_->schedule.steps[index];
  const programs::Block& block = *program_->blocks[step.block];
  // In the plugin's own wait, Ctrl-C would not be noticed. Until an input has been overwritten, the
  // launches so far can simply be dropped.
  if (index >= kMostLaunchesInFlight && !has_overwritten_inputs_)
    host::await(parts[index - kMostLaunchesInFlight].done);
  // Or the user's thread would have all of these to free, when it settles the launch.
  if (index > kMostLaunchesInFlight) {
    Launch::Part& old = parts[index - kMostLaunchesInFlight - 1];
    if (old.done.ready()) old.donated.clear();
  }
  std::vector<PJRT_Buffer*> arguments;
  std::vector<int64_t> kept;
  std::vector<int32_t> overwritten;
  arguments.reserve(block.parameters.size());
  for (const Schedule::Argument& argument : step.arguments) {
    if (block.donations[arguments.size()] >= 0)
      donates(argument) ? overwritten.push_back(argument.source)
                        : kept.push_back(std::ssize(arguments));
    arguments.push_back(buffer_of(argument.source).get());
  }
  if (words_[index] != nullptr) arguments.push_back(words_[index]);

  const bool takes_turn =
      block.has_collectives && !runtime.backend().platform->capabilities().has_interconnect;
  const std::shared_ptr<pjrt::Buffer> turn = takes_turn ? next_turn() : nullptr;
  if (turn) arguments.push_back(turn->get());
  const int launch_id = block.has_collectives ? launch_id_ + static_cast<int>(index) : 0;
  auto [results, done] =
      runtime.runner.execute(block, device_, arguments, kept, launch_id, takes_turn);
  if (turn) {
    device_.turn = std::make_shared<pjrt::Buffer>(std::move(results.back()));
    results.pop_back();
    has_taken_turn_ = true;
  }

  Launch::Part& part = parts.emplace_back(Launch::Part{std::move(done)});
  part.donated.reserve(overwritten.size());
  for (const int32_t source : overwritten) {
    const bool is_input = source < input_count_;
    part.donated.push_back(is_input ? std::move(inputs[source])
                                    : std::make_shared<pjrt::Buffer>(std::move(buffer_of(source))));
    has_overwritten_inputs_ = has_overwritten_inputs_ || is_input;
  }
  // The plugin frees a buffer once the launches that use it have run.
  for (const Schedule::Argument& argument : step.arguments) {
    if (argument.is_last_use && argument.source >= first_temporary_)
      buffer_of(argument.source) = {};
  }
  for (size_t i = 0; i < step.results.size(); ++i) {
    if (step.results[i] >= 0) buffer_of(step.results[i]) = std::move(results[i]);
  }
  if (!step.checks.empty()) part.flags = std::move(results.back());
}

void StepLaunches::run() {
  TPU_REQUIRE(std::ranges::all_of(inputs, [](const SharedBuffer& x) { return bool(*x); }),
              "an input has no values, since the program that was to compute it failed");
  for (size_t step = 0; step < program_->schedule.steps.size(); ++step) launch_step(step);
}

}  // namespace tpu::runtime
