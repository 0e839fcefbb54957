#include "runtime/executors/runner.h"

#include "collectives/alone.h"
#include "runtime/executors/invocation.h"
#include "runtime/repadding.h"
#include "runtime/runtime.h"
#include "runtime/transfer.h"

namespace tpu::runtime {

using diagnostics::Timeline;
using ir::Value;

void Runner::keep(Device& device, Value value) {
  device.pending.keep(device.index, std::move(value));
}

Value Runner::upload(Device& device, const void* source, ir::DType dtype, const ir::Dims& shape) {
  return make_upload(device, source, dtype, shape);
}

void Runner::download(const Value& value, void* destination) { copy_to_host(value, destination); }

std::unique_ptr<Prepared> Runner::prepare(const Request& request) {
  return std::make_unique<Invocation>(runtime_, request);
}

Value Runner::exchange(Device& device, collectives::Group& group, const std::vector<int>& members,
                       const ir::Collective& collective, const Value& x) {
  ir::Numbers ranks, devices;
  for (const int member : members) {
    ranks.push_back(group.ranks().at(member));
    devices.push_back(group.device_id(member));
  }
  const programs::ProgramPtr program = runtime_.cache().find_or_compile(
      collectives::recipe_of(collective, {x.dtype(), x.shape()}, ranks, devices),
      str("a collective of ", x.shape()));
  const AllocationPtr operand = padded_as({x.node()}, {{x.dtype(), x.shape()}})[0];
  runtime_.diagnostics.reports.deliver();

  device.queue.make_room();
  device.launcher.await();
  auto [buffers, done] = execute(*program->blocks[0], device, std::array{operand->buffer().get()},
                                 {}, group.next_launch_id(devices));
  ++runtime_.diagnostics.metrics.executions;
  ++runtime_.diagnostics.metrics.launches;
  std::vector<Launch::Part> parts;
  parts.push_back({std::move(done)});
  const auto launch = std::make_shared<Launch>(program);
  launch->issue(std::move(parts));
  device.queue.push(launch);
  const ir::Dims& shape = program->outputs[0].shape;
  return make_data(std::make_shared<Allocation>(std::move(buffers[0]), device, x.dtype(), shape),
                   x.dtype(), shape);
}

pjrt::Execution Runner::execute(const programs::Block& block, const Device& device,
                                std::span<PJRT_Buffer* const> arguments,
                                std::span<const int64_t> kept, int launch_id,
                                bool gives_turn) const {
  Timeline& timeline = runtime_.diagnostics.timeline;
  const int64_t start = timeline.is_on() ? Timeline::now() : 0;
  pjrt::Execution execution =
      block.executable.execute(runtime_.pjrt_device(device.index), arguments,
                               block.results.size() + (gives_turn ? 1 : 0), kept, launch_id);
  if (start != 0) {
    execution.done.on_ready(
        [&timeline, start, index = device.index, name = "program " + block.key.hex()] {
          timeline.add({diagnostics::Track::Executions, name, index, start, Timeline::now()});
        });
  }
  return execution;
}

}  // namespace tpu::runtime
