#pragma once

#include <ATen/core/Tensor.h>

#include "ir/build/checks.h"
#include "runtime/periods.h"
#include "runtime/slot.h"

namespace tpu::device {

class BackwardPass;

// The op that a thread is recording. What it writes comes to depend on its own checks, and on the
// doubts of all that it has read; runtime/errors/doubt.h says what that means. Within a capture or
// a region, the ops count as parts of the one around them.
class Operation final : private ir::CheckSink {
 public:
  // `name` is not copied. An in-place op names the tensor that it has `updated`, so that an earlier
  // update of that being dropped is no reason to drop this one.
  Operation(const char* name, c10::DeviceIndex device, const at::Tensor* updated = nullptr);
  ~Operation() override;

  const runtime::DoubtPtr& doubt() const { return doubt_; }
  void depend_on(const runtime::DoubtPtr& doubt);

  // These act for the thread's current op.
  static ir::Value read(runtime::Slot& slot);
  // `value` is for the whole storage of `tensor`. Unless it `is_whole`, it keeps some old contents.
  static void write(const at::Tensor& tensor, ir::Value value, bool is_whole);

  // The same for a storage that the op has made.
  static void fill(runtime::Slot& slot, ir::Value value);

  // Of the thread's latest op, which has ended.
  static runtime::RecordedOp summary(uint32_t id);

  // For a storage that has got its value already, from a program that may have dropped an update.
  void mark(runtime::Slot& slot, const at::Tensor* updated);

 private:
  void add(ir::Value check) override;
  const runtime::DoubtPtr& cause();

  ir::OriginScope origin_;
  c10::DeviceIndex device_;
  Operation* outer_;
  bool is_part_;
  // How many parts of it are being recorded.
  int parts_ = 0;
  BackwardPass* pass_ = nullptr;
  const runtime::Slot* updated_ = nullptr;
  bool has_read_updated_ = false, is_updated_sound_ = false;
  runtime::DoubtPtr doubt_;
};

}  // namespace tpu::device
