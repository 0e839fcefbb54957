#include "runtime/transfer.h"

#include "host/interrupt.h"
#include "runtime/runtime.h"

namespace tpu::runtime {
namespace {

using diagnostics::Timeline;
using diagnostics::Track;
using ir::Dims;

PJRT_Buffer_Type pjrt_type(ir::DType dtype) {
  constexpr std::array kTypes = {
#define TPU_TYPE(name, mlir, bytes, kind, pjrt, torch) PJRT_Buffer_Type_##pjrt,
      TPU_FOR_EACH_DTYPE(TPU_TYPE)
#undef TPU_TYPE
  };
  return kTypes.at(static_cast<size_t>(dtype));
}

void copy_to_host(const Allocation& allocation, void* destination) {
  if (allocation.bytes() == 0) return;
  // A copy cannot be called off. So a small one, which is worth queueing behind its program, goes
  // to memory that outlives an interrupt. In a profile the wait would pass for part of the copy.
  constexpr int64_t kSmallBytes = 64 << 10;
  diagnostics::Diagnostics& diagnostics = Runtime::get().diagnostics;
  const bool is_queued = allocation.bytes() <= kSmallBytes && !diagnostics.timeline.is_on();
  if (!is_queued) host::await(allocation.buffer().ready());
  const Timeline::Scope span(diagnostics.timeline, Track::Transfers, "to the host",
                             allocation.device().index, allocation.bytes());
  const std::span bytes(static_cast<std::byte*>(destination), allocation.bytes());
  const auto staged = std::make_shared<std::vector<std::byte>>(is_queued ? bytes.size() : 0);
  const pjrt::Event copied =
      allocation.buffer().to_host(is_queued ? *staged : bytes, allocation.shape().size());
  try {
    if (is_queued) host::await(copied);
  } catch (...) {
    copied.on_ready([staged] {});
    throw;
  }
  copied.wait();
  std::ranges::copy(*staged, bytes.begin());
  diagnostics.metrics.bytes_to_host += allocation.bytes();
}

// Fetches the `elements` at the start of each axis into a host array of `shape`.
void copy_to_host(const Allocation& allocation, const Dims& elements, ir::DType dtype,
                  std::byte* destination, const Dims& shape) {
  if (allocation.shape() == shape) return copy_to_host(allocation, destination);
  std::vector<std::byte> source(allocation.bytes());
  copy_to_host(allocation, source.data());
  std::vector<int64_t> starts;
  ir::for_each_row(elements, ir::row_major_strides(shape),
                   [&](int64_t /*row*/, int64_t offset) { starts.push_back(offset); });
  ir::for_each_row(
      elements, ir::row_major_strides(allocation.shape()), [&](int64_t row, int64_t offset) {
        std::copy_n(source.data() + offset * width(dtype), elements.back() * width(dtype),
                    destination + starts[row] * width(dtype));
      });
}

AllocationPtr resize_on_device(const Allocation& allocation, ir::DType dtype, const Dims& shape) {
  const auto graph = [&] {
    const ir::Value input = ir::make(ir::Op::Parameter, dtype, allocation.shape());
    return ir::Graph{{input}, {ir::resize(input, shape)}};
  };
  const Hash key = Hash()
                       .add("repad")
                       .add(static_cast<uint64_t>(dtype))
                       .add_all(allocation.shape())
                       .add_all(shape);
  const programs::ProgramPtr program = Runtime::get().cache().find_or_compile(
      {key, graph}, str("a buffer of ", allocation.shape(), " is needed as ", shape));
  Device& device = allocation.device();
  require_memory(device, program->peak_bytes);
  auto execution = Runtime::get().runner.execute(*program->blocks[0], device,
                                                 std::array{allocation.buffer().get()});
  ++Runtime::get().diagnostics.metrics.executions;
  return std::make_shared<Allocation>(std::move(execution.outputs[0]), device, dtype, shape);
}

}  // namespace

ir::Value upload(int device, const void* source, ir::DType dtype, const Dims& shape) {
  return Executor::current().upload(Runtime::get().device(device), source, dtype, shape);
}

void download(const ir::Value& value, void* destination) {
  Executor::current().download(value, destination);
}

ir::Value copy_to_device(const ir::Value& value, int device) {
  Executor::current().require_values();
  Runtime& runtime = Runtime::get();
  PJRT_Device* const target = runtime.pjrt_device(device);
  const Data& data = data_of(value.node());
  const AllocationPtr source = data.allocation();
  require_memory(runtime.device(device), source->bytes());
  auto copy = std::make_shared<Allocation>(source->buffer().to_device(target),
                                           runtime.device(device), value.dtype(), source->shape());
  return make_data(std::move(copy), value.dtype(), value.shape());
}

void require_memory(Device& device, int64_t bytes) {
  Runtime::get().backend().platform->require_memory(bytes, [&] {
    if (const LaunchPtr newest = device.queue.newest()) newest->await();
  });
}

AllocationPtr allocate_from_host(Device& device, const void* source, ir::DType dtype,
                                 const Dims& shape) {
  Runtime& runtime = Runtime::get();
  const pjrt::Client& client = runtime.backend().client;
  require_memory(device, ir::product(shape) * width(dtype));
  const Timeline::Scope span(runtime.diagnostics.timeline, Track::Transfers, "to the device",
                             device.index, ir::product(shape) * width(dtype));
  auto allocation = std::make_shared<Allocation>(
      client.upload(source, pjrt_type(dtype), shape, runtime.pjrt_device(device.index)), device,
      dtype, shape);
  runtime.diagnostics.metrics.bytes_to_device += allocation->bytes();
  return allocation;
}

pjrt::Buffer upload_words(const Device& device, std::span<const uint32_t> words) {
  Runtime& runtime = Runtime::get();
  runtime.diagnostics.metrics.bytes_to_device += std::ssize(words) * 4;
  return runtime.backend().client.upload(words.data(), PJRT_Buffer_Type_U32,
                                         std::array{std::ssize(words)},
                                         runtime.pjrt_device(device.index));
}

void copy_to_host(const ir::Value& value, void* destination) {
  Runtime::get().require_not_forked();
  const AllocationPtr allocation = data_of(value.node()).allocation();
  try {
    host::interruptibly([&] {
      copy_to_host(*allocation, value.shape(), value.dtype(), static_cast<std::byte*>(destination),
                   value.shape());
    });
  } catch (const Error&) {
    allocation->device().queue.forget_errors();
    throw;
  }
}

AllocationPtr padded_as(const ir::Node* input, const Dims& shape) {
  Data& data = data_of(input);
  AllocationPtr allocation = data.allocation();
  if (allocation->shape() == shape) return allocation;
  // A program is compiled for each pair of shapes. That is rare for the outputs of programs, but
  // uploads come in every size; so they, and whatever is tiny, go by way of the host.
  constexpr int64_t kTinyBytes = 16 << 10;
  if (data.source != Data::Source::Host && allocation->bytes() > kTinyBytes) {
    allocation = resize_on_device(*allocation, input->dtype, shape);
  } else {
    std::vector<std::byte> host(ir::product(shape) * width(input->dtype));
    copy_to_host(*allocation, input->shape, input->dtype, host.data(), shape);
    allocation = allocate_from_host(allocation->device(), host.data(), input->dtype, shape);
  }
  data.set_allocation(allocation);
  return allocation;
}

}  // namespace tpu::runtime
