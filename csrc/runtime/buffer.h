// Values that are on a device.
#pragma once

#include "diagnostics/memory_use.h"
#include "runtime/launch.h"

namespace tpu::runtime {

struct Device;

// Row-major elements on the host.
using HostBytes = std::shared_ptr<const std::byte[]>;  // NOLINT(modernize-avoid-c-arrays)

// A PJRT buffer, counted in its device's memory.
class Allocation {
 public:
  Allocation(pjrt::Buffer buffer, Device& device, ir::DType dtype, ir::Dims shape,
             const char* origin = ir::current_origin());
  // If there is a `promise`, the buffer is filled in by then; see runtime/launcher.h.
  Allocation(SharedBuffer buffer, std::shared_future<void> promise, Device& device, ir::DType dtype,
             ir::Dims shape, const char* origin);
  // The buffer is made when it is first asked for; runtime/uploads.h says why.
  Allocation(HostBytes elements, Device& device, ir::DType dtype, ir::Dims shape);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  // Both throw for the stand-ins of a dry run. The first waits for one that is promised.
  const pjrt::Buffer& buffer() const;
  const SharedBuffer& shared_buffer() const;
  // Null, unless the host still has them.
  HostBytes elements() const;
  Device& device() const { return device_; }
  // With padding, which follows the elements along each axis.
  const ir::Dims& shape() const { return shape_; }
  int64_t bytes() const { return counted_.bytes; }
  uint64_t address() const { return counted_.address; }
  const char* origin() const { return counted_.origin; }

 private:
  SharedBuffer buffer_;
  std::shared_future<void> promise_;
  Device& device_;
  ir::Dims shape_;
  diagnostics::MemoryUse::Buffer counted_;
  ir::DType dtype_;
  bool is_deferred_ = false;
  mutable std::once_flag sending_;
  mutable SpinLock mutex_;
  mutable HostBytes elements_;
};
using AllocationPtr = std::shared_ptr<const Allocation>;

// What an Op::Data node stands for. Its elements never change, but the memory that holds them is
// replaced when a program wants other padding, and dropped when it is donated.
class Data : public ir::Resource {
 public:
  enum class Source : uint8_t { Program, Host, StandIn };

  Data(AllocationPtr allocation, Source source, uint64_t launch_number)
      : source(source), launch_number(launch_number), allocation_(std::move(allocation)) {}

  AllocationPtr allocation() const;
  void set_allocation(AllocationPtr allocation);
  // Of a small upload, which keeps them so that it can be sent again with other padding.
  HostBytes elements() const;
  void keep_elements(HostBytes elements);
  // For a stand-in, what computes it from real data; optional.
  ir::Value known() const;
  void set_known(ir::Value known);

  // The bits of the axes whose padding is fitted; see shapes/buckets.h.
  std::atomic<uint32_t> fitted_axes{0};
  const Source source;
  // Of the launch that made it, or 0.
  const uint64_t launch_number;

 private:
  mutable SpinLock mutex_;
  AllocationPtr allocation_;
  HostBytes elements_;
  ir::Value known_;
};

inline Data& data_of(const ir::Node* node) {
  return static_cast<Data&>(*node->as<ir::attr::Data>().resource);
}
inline bool is_ready(const ir::Value& value) { return value->op == ir::Op::Data; }
inline bool is_stand_in(const ir::Value& value) {
  return value && is_ready(value) && data_of(value.node()).source == Data::Source::StandIn;
}

ir::Value make_data(AllocationPtr allocation, ir::DType dtype, const ir::Dims& shape,
                    Data::Source source = Data::Source::Program, uint64_t launch_number = 0);

}  // namespace tpu::runtime
