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

// Fetches the `elements` at the start of each axis.
void copy_to_host(const Allocation& allocation, const Dims& elements, ir::DType dtype,
                  std::byte* destination) {
  if (allocation.shape() == elements) return copy_to_host(allocation, destination);
  std::vector<std::byte> source(allocation.bytes());
  copy_to_host(allocation, source.data());
  const int64_t row_bytes = elements.back() * width(dtype);
  ir::for_each_row(elements, ir::row_major_strides(allocation.shape()),
                   [&](int64_t row, int64_t offset) {
                     std::copy_n(source.data() + offset * width(dtype), row_bytes,
                                 destination + row * row_bytes);
                   });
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
  if (const HostBytes elements = data.elements())
    return make_upload(runtime.device(device), elements.get(), value.dtype(), value.shape());
  const AllocationPtr source = data.allocation();
  require_memory(runtime.device(device), source->bytes());
  auto copy = std::make_shared<Allocation>(source->buffer().to_device(target),
                                           runtime.device(device), value.dtype(), source->shape());
  ir::Value result = make_data(std::move(copy), value.dtype(), value.shape());
  data_of(result.node()).fitted_axes = data.fitted_axes.load();
  return result;
}

void require_memory(Device& device, int64_t bytes) {
  if (const int64_t cap = device.memory.cap; cap != diagnostics::MemoryUse::kNoCap) {
    const int64_t used = device.memory.snapshot().bytes.current;
    if (bytes > std::max<int64_t>(cap - used, 0)) {
      throw Error(
          ErrorKind::OutOfMemory,
          str("device \"tpu\" is out of memory: it needs ", bytes >> 20, " MB more, holds ",
              used >> 20, " MB, and set_per_process_memory_fraction allows ", cap >> 20, " MB"));
    }
  }
  Runtime::get().backend().platform->require_memory(bytes, [&] {
    if (const LaunchPtr newest = device.queue.newest()) newest->await();
  });
}

int64_t free_bytes(Device& device) {
  Runtime& runtime = Runtime::get();
  if (!runtime.backend().has_memory_limit) return INT64_MAX;
  const auto memory = runtime.backend().client.memory(runtime.pjrt_device(device.index));
  return (memory ? memory->limit : INT64_MAX) - device.memory.snapshot().bytes.current;
}

void require_room(Device& device, int64_t bytes) {
  const int64_t free = free_bytes(device);
  if (bytes > free) {
    throw Error(ErrorKind::OutOfMemory,
                str("device \"tpu\" is out of memory: it needs ", bytes >> 20, " MB more, and has ",
                    free >> 20, " MB free"));
  }
}

pjrt::Buffer send(const Device& device, const void* source, ir::DType dtype, const Dims& shape) {
  Runtime& runtime = Runtime::get();
  const Timeline::Scope span(runtime.diagnostics.timeline, Track::Transfers, "to the device",
                             device.index, ir::product(shape) * width(dtype));
  return runtime.backend().client.upload(source, pjrt_type(dtype), shape,
                                         runtime.pjrt_device(device.index));
}

ir::Value make_upload(Device& device, const void* source, ir::DType dtype, const Dims& shape) {
  const int64_t bytes = ir::product(shape) * width(dtype);
  require_memory(device, bytes);
  HostBytes elements;
  AllocationPtr allocation;
  if (device.uploads.should_wait(dtype, shape)) {
    // Programs catch this error at the upload, where the plugin would have raised it.
    if (bytes > Uploads::kSmallBytes) require_room(device, bytes);
    auto copy =
        std::make_shared_for_overwrite<std::byte[]>(bytes);  // NOLINT(modernize-avoid-c-arrays)
    std::copy_n(static_cast<const std::byte*>(source), bytes, copy.get());
    allocation = std::make_shared<Allocation>(elements = std::move(copy), device, dtype, shape);
    device.uploads.add(allocation);
  } else {
    allocation =
        std::make_shared<Allocation>(send(device, source, dtype, shape), device, dtype, shape);
  }
  Runtime::get().diagnostics.metrics.bytes_to_device += bytes;
  ir::Value value = make_data(std::move(allocation), dtype, shape, Data::Source::Host);
  if (bytes <= Uploads::kSmallBytes) data_of(value.node()).keep_elements(std::move(elements));
  return value;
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
  if (const HostBytes elements = allocation->elements()) {
    std::copy_n(elements.get(), value.bytes(), static_cast<std::byte*>(destination));
    Runtime::get().diagnostics.metrics.bytes_to_host += value.bytes();
    return;
  }
  try {
    host::interruptibly([&] {
      copy_to_host(*allocation, value.shape(), value.dtype(), static_cast<std::byte*>(destination));
    });
  } catch (const Error&) {
    allocation->device().queue.forget_errors();
    throw;
  }
}

}  // namespace tpu::runtime
