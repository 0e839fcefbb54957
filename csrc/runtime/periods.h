// Finds loops in a stream of ops.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace tpu::runtime {

struct RecordedOp {
  // Tells one PyTorch op from another.
  uint32_t id;
  // The count of elements that it wrote; and which ready buffer it read last, or 0.
  uint32_t sizes, buffers;
  bool records_gradients;
  // The bytes that were uploaded since the op before.
  int64_t uploaded = 0;
};

struct Period {
  size_t length;
  // An op with which a turn begins.
  size_t first;
};

// The shortest period that the latter half of `ops` repeats at least twice. The first half may hold
// whatever came before the loop.
std::optional<Period> find_period(std::span<const RecordedOp> ops);

// The period of a loop at the end of `ops` that takes batches of changing sizes through one model.
// The layers of a model and the updates of an optimiser change sizes too, but also their weights.
std::optional<Period> find_changing_batches(std::span<const RecordedOp> ops);

}  // namespace tpu::runtime
