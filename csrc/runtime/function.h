#pragma once

#include <optional>

#include "pjrt/plugin.h"
#include "runtime/executors/capture.h"
#include "runtime/slot.h"
#include "shapes/trace.h"

namespace tpu::runtime {

// A captured graph. It is traced once, so a call costs nothing for each of its nodes.
class Function {
 public:
  // Stands for an argument during the capture.
  static ir::Value placeholder(ir::DType dtype, const ir::Dims& shape);

  // The buffer of an argument that is `overwritten` may be reused. `flags` are for the compiler.
  Function(int device, std::vector<ir::Value> placeholders, const std::vector<bool>& overwritten,
           const std::vector<ir::Value>& results, Capture& capture, pjrt::Options flags);

  // Launches one program. The arguments must hold buffers of their placeholders' types.
  void call(const std::vector<Slot*>& arguments, const std::vector<Slot*>& results) const;

 private:
  struct Key {
    // Among the words of the scalars, or -1 if the random numbers are not used.
    int64_t low, high;
    std::function<uint64_t()> next;
  };

  void launch(const std::vector<Slot*>& arguments, const std::vector<Slot*>& results,
              const std::vector<uint32_t>& scalars) const;

  int device_;
  pjrt::Options flags_;
  std::optional<shapes::Trace> trace_;
  std::vector<bool> donatable_;
  // For each input of the trace its argument, or -1 for a constant; for each result its output.
  std::vector<int64_t> argument_of_, output_of_;
  std::vector<uint32_t> scalars_;
  std::vector<Key> keys_;
};

}  // namespace tpu::runtime
