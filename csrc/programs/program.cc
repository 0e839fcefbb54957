#include "programs/program.h"

namespace tpu::programs {

Program::Program(std::vector<BlockPtr> blocks, blocks::Schedule schedule,
                 std::vector<ir::Type> inputs, std::vector<ir::Type> outputs)
    : blocks(std::move(blocks)),
      schedule(std::move(schedule)),
      inputs(std::move(inputs)),
      outputs(std::move(outputs)) {
  const auto bytes = [](const ir::Type& type) {
    return ir::product(type.shape) * width(type.dtype);
  };
  int64_t held = 0;
  int32_t flags = 0;
  for (const blocks::Schedule::Step& step : this->schedule.steps) {
    const Block& block = *this->blocks[step.block];
    int64_t freed = 0;
    for (size_t i = 0; i < step.results.size(); ++i) {
      held += bytes(block.results[i]);
      freed += step.results[i] < 0 ? bytes(block.results[i]) : 0;
    }
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      const auto [source, is_last_use, may_donate] = step.arguments[i];
      if (may_donate && block.donations[i] >= 0) {
        held -= bytes(block.parameters[i]);
      } else if (may_donate && source >= std::ssize(this->inputs)) {
        freed += bytes(block.parameters[i]);
      }
    }
    peak_bytes = std::max(peak_bytes, held + block.temporary_bytes);
    held -= freed;

    for (const int32_t check : step.checks) {
      flag_places.resize(std::max<size_t>(flag_places.size(), check + 1));
      flag_places[check] = flags++;
    }
  }
  temporary_bytes = peak_bytes - held;
}

}  // namespace tpu::programs
