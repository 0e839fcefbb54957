#include "runtime/buffer.h"

#include "host/interrupt.h"
#include "runtime/device.h"
#include "runtime/transfer.h"

namespace tpu::runtime {

Allocation::Allocation(pjrt::Buffer buffer, Device& device, ir::DType dtype, ir::Dims shape,
                       const char* origin)
    : Allocation(std::make_shared<pjrt::Buffer>(std::move(buffer)), {}, device, dtype,
                 std::move(shape), origin) {}

Allocation::Allocation(SharedBuffer buffer, std::shared_future<void> promise, Device& device,
                       ir::DType dtype, ir::Dims shape, const char* origin)
    : buffer_(std::move(buffer)),
      promise_(std::move(promise)),
      device_(device),
      shape_(std::move(shape)),
      counted_{ir::product(shape_) * width(dtype),
               info(dtype).name,
               {shape_.begin(), shape_.end()},
               origin},
      dtype_(dtype) {
  device_.memory.allocate(counted_);
}

Allocation::Allocation(HostBytes elements, Device& device, ir::DType dtype, ir::Dims shape)
    : Allocation(pjrt::Buffer(), device, dtype, std::move(shape)) {
  is_deferred_ = true;
  elements_ = std::move(elements);
}

HostBytes Allocation::elements() const {
  const std::scoped_lock lock(mutex_);
  return elements_;
}

Allocation::~Allocation() { device_.memory.free(counted_); }

const pjrt::Buffer& Allocation::buffer() const {
  if (promise_.valid()) {
    host::await(promise_);
    if (!*buffer_) promise_.get();
  }
  return *shared_buffer();
}

const SharedBuffer& Allocation::shared_buffer() const {
  if (is_deferred_) {
    std::call_once(sending_, [this] {
      const HostBytes sent = elements();
      *buffer_ = send(device_, sent.get(), dtype_, shape_);
      device_.uploads.note_sent_as_is(dtype_, shape_);
      const std::scoped_lock lock(mutex_);
      elements_ = nullptr;
    });
  }
  TPU_REQUIRE(promise_.valid() || *buffer_,
              "a tensor of a run that is being planned has no memory");
  return buffer_;
}

AllocationPtr Data::allocation() const {
  const std::scoped_lock lock(mutex_);
  TPU_REQUIRE(allocation_ != nullptr,
              "this tensor has no values: it only stood for an input of a compiled graph, or its "
              "memory went to a program that then failed");
  return allocation_;
}

void Data::set_allocation(AllocationPtr allocation) {
  const std::scoped_lock lock(mutex_);
  std::swap(allocation_, allocation);
}

HostBytes Data::elements() const {
  std::unique_lock lock(mutex_);
  if (elements_ || !allocation_) return elements_;
  const AllocationPtr allocation = allocation_;
  lock.unlock();
  return allocation->elements();
}

void Data::keep_elements(HostBytes elements) {
  const std::scoped_lock lock(mutex_);
  std::swap(elements_, elements);
}

ir::Value Data::known() const {
  const std::scoped_lock lock(mutex_);
  return known_;
}

void Data::set_known(ir::Value known) {
  const std::scoped_lock lock(mutex_);
  std::swap(known_, known);
}

ir::Value make_data(AllocationPtr allocation, ir::DType dtype, const ir::Dims& shape,
                    Data::Source source, uint64_t launch_number) {
  return ir::make_data(dtype, shape,
                       std::make_shared<Data>(std::move(allocation), source, launch_number));
}

}  // namespace tpu::runtime
