// Values that are on a device, and how they get there and back.
#pragma once

#include "runtime/launch.h"

namespace tpu::runtime {

// Held while a buffer is passed to PJRT or replaced, and while programs are looked up.
std::mutex& launch_mutex();

// A PJRT buffer, counted in its device's memory.
class Allocation {
 public:
  Allocation(pjrt::Buffer buffer, int device, ir::DType dtype, ir::Dims shape);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  // Throws for the stand-ins of a DryRun.
  const pjrt::Buffer& buffer() const;
  int device() const { return device_; }
  // With padding, which follows the elements along each axis.
  const ir::Dims& shape() const { return shape_; }
  int64_t bytes() const { return bytes_; }

 private:
  pjrt::Buffer buffer_;
  int device_;
  ir::Dims shape_;
  int64_t bytes_;
};

// What an Op::Data node stands for.
struct Data : ir::Resource {
  // Replaced when a program wants other padding, and dropped when it is donated.
  std::shared_ptr<const Allocation> allocation;
  PendingChecks pending_checks;
  bool uploaded = false, stands_in = false;
  // For a stand-in, what computes it from real data; optional.
  ir::Value known;
};

inline Data& data_of(const ir::Node* node) { return static_cast<Data&>(*node->resource); }
inline bool is_ready(const ir::Value& value) { return value->op == ir::Op::Data; }

ir::Value make_data(std::shared_ptr<const Allocation> allocation, ir::DType dtype,
                    const ir::Dims& shape, PendingChecks pending_checks);

// Host data is row-major. `source` may change as soon as this returns.
ir::Value upload(int device, const void* source, ir::DType dtype, const ir::Dims& shape);
pjrt::Buffer upload_words(int device, const std::vector<uint32_t>& words);
// These take ready values. A download waits, and throws any error that spoiled the value.
void download(const ir::Value& value, void* destination);
// Throws only if the execution failed, and not for a violated check.
void download_unchecked(const ir::Value& value, void* destination);
ir::Value copy_to_device(const ir::Value& value, int device);

// Gives an input the padding that a program expects. Needs the launch lock.
void repad(const ir::Node* input, const ir::Dims& shape);

}  // namespace tpu::runtime
