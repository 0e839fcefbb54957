#include "runtime/buffer.h"

#include "diagnostics/metrics.h"
#include "diagnostics/timeline.h"
#include "host/interrupt.h"
#include "runtime/backend.h"
#include "runtime/executors/capture.h"
#include "runtime/executors/dry_run.h"

namespace tpu::runtime {
namespace {

using ir::Dims;
using AllocationPtr = std::shared_ptr<const Allocation>;

PJRT_Buffer_Type pjrt_type(ir::DType dtype) {
  constexpr std::array kTypes = {
#define TPU_TYPE(name, mlir, bytes, kind, pjrt, torch) PJRT_Buffer_Type_##pjrt,
      TPU_FOR_EACH_DTYPE(TPU_TYPE)
#undef TPU_TYPE
  };
  return kTypes.at(static_cast<size_t>(dtype));
}

AllocationPtr allocate_from_host(int device, const void* source, ir::DType dtype,
                                 const Dims& shape) {
  const Backend& backend = Backend::get();
  const timeline::Scope span(timeline::Track::Transfers, "to the device", device,
                             ir::product(shape) * width(dtype));
  auto allocation = std::make_shared<Allocation>(
      backend.client().upload(source, pjrt_type(dtype), shape, backend.device(device)), device,
      dtype, shape);
  metrics().bytes_to_device += allocation->bytes();
  return allocation;
}

void copy_to_host(const Allocation& allocation, void* destination) {
  if (allocation.bytes() == 0) return;
  // A copy cannot be called off. So a small one, which is worth queueing behind its program, goes
  // to memory that outlives an interrupt. In a profile the wait would pass for part of the copy.
  constexpr int64_t kSmallBytes = 64 << 10;
  const bool is_queued = allocation.bytes() <= kSmallBytes && !timeline::is_on();
  if (!is_queued) await(allocation.buffer().ready());
  const timeline::Scope span(timeline::Track::Transfers, "to the host", allocation.device(),
                             allocation.bytes());
  const std::span bytes(static_cast<std::byte*>(destination), allocation.bytes());
  const auto staged = std::make_shared<std::vector<std::byte>>(is_queued ? bytes.size() : 0);
  const pjrt::Event copied =
      allocation.buffer().to_host(is_queued ? *staged : bytes, allocation.shape().size());
  try {
    if (is_queued) await(copied);
  } catch (...) {
    copied.on_ready([staged] {});
    throw;
  }
  copied.wait();
  std::ranges::copy(*staged, bytes.begin());
  metrics().bytes_to_host += allocation.bytes();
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
  const ProgramPtr program = ProgramCache::get().find_or_compile(
      {key, graph}, str("a buffer of ", allocation.shape(), " is needed as ", shape));
  const int device = allocation.device();
  auto execution = program->execute(device, std::array{allocation.buffer().get()});
  return std::make_shared<Allocation>(std::move(execution.outputs[0]), device, dtype, shape);
}

AllocationPtr current_allocation(const ir::Value& value) {
  Capture::forbid_read();
  require_not_forked();
  const std::scoped_lock lock(launch_mutex());
  return data_of(value.node()).allocation;
}

}  // namespace

std::mutex& launch_mutex() {
  static std::mutex mutex;
  return mutex;
}

Allocation::Allocation(pjrt::Buffer buffer, int device, ir::DType dtype, Dims shape)
    : buffer_(std::move(buffer)),
      device_(device),
      shape_(std::move(shape)),
      bytes_(ir::product(shape_) * width(dtype)) {
  MemoryUse::of(device_).allocate(bytes_);
}

Allocation::~Allocation() { MemoryUse::of(device_).free(bytes_); }

const pjrt::Buffer& Allocation::buffer() const {
  TPU_REQUIRE(buffer_, "a tensor of a run that is being planned has no memory");
  return buffer_;
}

ir::Value make_data(AllocationPtr allocation, ir::DType dtype, const Dims& shape,
                    PendingChecks pending_checks) {
  auto data = std::make_unique<Data>();
  data->allocation = std::move(allocation);
  data->pending_checks = std::move(pending_checks);
  return ir::make_data(dtype, shape, std::move(data));
}

ir::Value upload(int device, const void* source, ir::DType dtype, const Dims& shape) {
  if (DryRun::current() != nullptr && !DryRun::is_small(ir::product(shape) * width(dtype)))
    return DryRun::stand_in(device, dtype, shape);
  ir::Value value = make_data(allocate_from_host(device, source, dtype, shape), dtype, shape, {});
  data_of(value.node()).uploaded = true;
  return value;
}

pjrt::Buffer upload_words(int device, const std::vector<uint32_t>& words) {
  const Backend& backend = Backend::get();
  metrics().bytes_to_device += std::ssize(words) * 4;
  return backend.client().upload(words.data(), PJRT_Buffer_Type_U32, std::array{std::ssize(words)},
                                 backend.device(device));
}

void download_unchecked(const ir::Value& value, void* destination) {
  const AllocationPtr allocation = current_allocation(value);
  if (DryRun* dry_run = DryRun::current(); dry_run != nullptr && DryRun::is_stand_in(value)) {
    std::unique_lock lock(launch_mutex());
    const ir::Value real = dry_run->evaluate(value);
    lock.unlock();
    return real ? download(real, destination) : void(std::memset(destination, 0, value.bytes()));
  }
  try {
    interruptibly([&] {
      copy_to_host(*allocation, value.shape(), value.dtype(), static_cast<std::byte*>(destination),
                   value.shape());
    });
  } catch (const Error&) {
    LaunchQueue::of(allocation->device()).forget_errors();
    throw;
  }
}

void download(const ir::Value& value, void* destination) {
  download_unchecked(value, destination);
  for (const PendingCheck& pending : data_of(value.node()).pending_checks)
    pending.launch->throw_if_violated(pending.check);
}

ir::Value copy_to_device(const ir::Value& value, int device) {
  const AllocationPtr source = current_allocation(value);
  auto copy =
      std::make_shared<Allocation>(source->buffer().to_device(Backend::get().device(device)),
                                   device, value.dtype(), source->shape());
  return make_data(std::move(copy), value.dtype(), value.shape(),
                   data_of(value.node()).pending_checks);
}

void repad(const ir::Node* input, const Dims& shape) {
  // A program is compiled for each pair of shapes. That is rare for the outputs of programs, but
  // uploads come in every size; so they, and whatever is tiny, go by way of the host.
  constexpr int64_t kTinyBytes = 16 << 10;
  Data& data = data_of(input);
  const Allocation& allocation = *data.allocation;
  if (!data.uploaded && allocation.bytes() > kTinyBytes) {
    data.allocation = resize_on_device(allocation, input->dtype, shape);
    return;
  }
  std::vector<std::byte> host(ir::product(shape) * width(input->dtype));
  copy_to_host(allocation, input->shape, input->dtype, host.data(), shape);
  data.allocation = allocate_from_host(allocation.device(), host.data(), input->dtype, shape);
}

}  // namespace tpu::runtime
