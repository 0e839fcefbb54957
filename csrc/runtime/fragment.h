#pragma once

#include "runtime/executors/capture.h"
#include "shapes/trace.h"

namespace tpu::runtime {

// A captured graph that is recorded anew at each use, and so joins the pending program. Unlike a
// Function it costs the host time for each node, though far less than the ops did, and no launch.
class Fragment {
 public:
  // A placeholder may be null. The capture must have kept nothing but checks.
  Fragment(const std::vector<ir::Value>& placeholders, const std::vector<ir::Value>& results,
           const Capture& capture);

  int32_t size() const { return trace_.size(); }
  bool draws_random_numbers() const { return !keys_.empty(); }

  // Two fragments with one structure differ only in their numbers: those of the trace, and then
  // the scalars that are whole numbers. It may read a constant back.
  Hash structure() const;
  const ir::Numbers& numbers() const { return numbers_; }
  // False if a number that has a slope is in an op whose attributes would have to follow it.
  bool can_move(std::span<const int64_t> slopes) const;

  struct Recorded {
    std::vector<ir::Value> results, checks;
  };
  // Each argument must have the type of its placeholder under these `numbers`. This throws if they
  // do not fit together, and then has had no effect but to draw its random keys.
  Recorded record(const std::vector<ir::Value>& arguments, std::span<const int64_t> numbers) const;
  // The shape that an argument needs under `numbers`; nothing if it is not used.
  std::optional<ir::Type> type_of_argument(size_t index, std::span<const int64_t> numbers) const;

 private:
  ir::Dims dims_at(int32_t position, int64_t skipped, std::span<const int64_t> numbers) const;
  ir::Value rebuild(int32_t position, ir::Values operands, std::span<const int64_t> numbers) const;

  shapes::Trace trace_;
  std::vector<int32_t> order_;
  // Positions in the trace, or -1 for what is not used.
  std::vector<int32_t> arguments_, results_;
  struct Key {
    int32_t low, high;
    std::function<uint64_t()> next;
  };
  std::vector<Key> keys_;
  ir::Numbers numbers_;
  // By position, for a scalar that is a whole number: its index among the numbers. Otherwise -1.
  std::vector<int32_t> scalar_numbers_;
};

}  // namespace tpu::runtime
