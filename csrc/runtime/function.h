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

  struct Result {
    ir::Value value;
    // What its storage held before, if the result is an update; which may then be dropped.
    ir::Value old;
  };
  // The buffer of an argument that is `overwritten` may be reused. `flags` are for the compiler.
  Function(int device, std::vector<ir::Value> placeholders, const std::vector<bool>& overwritten,
           std::vector<Result> results, Capture& capture, pjrt::Options flags,
           bool is_replay = false);

  bool can_drop(size_t result) const { return can_drop_[result]; }

  // Compiles the program for good: no better one replaces it later. Does nothing if the ranks have
  // to agree on it.
  void prepare() const;

  // A graph with collectives is offered to the other ranks, unless they have promised to run it.
  // If they accept, it must then be called with what this gives.
  struct Offer {
    bool is_declined = false;
    std::optional<programs::Selection> agreed;
  };
  Offer offer() const;

  // Launches one program. The arguments must hold buffers of their placeholders' types. To errors
  // a call is one op: given the doubt of what it reads, this gives the doubt of what it writes.
  DoubtPtr call(const std::vector<Slot*>& arguments, const std::vector<Slot*>& results,
                const DoubtPtr& doubt, const programs::Selection* agreed = nullptr) const;

 private:
  struct Key {
    // Among the words of the scalars, or -1 if the random numbers are not used.
    int64_t low, high;
    std::function<uint64_t()> next;
  };

  LaunchPtr launch(const std::vector<Slot*>& arguments, const std::vector<Slot*>& results,
                   const std::vector<uint32_t>& scalars, const programs::Selection* agreed) const;

  int device_;
  pjrt::Options flags_;
  bool is_replay_;
  std::optional<shapes::Trace> trace_;
  std::vector<bool> donatable_, can_drop_;
  // The word that drops all updates, or -1 if there are none.
  int64_t stop_word_;
  // For each input of the trace its argument, or -1 for a constant; for each result its output.
  std::vector<int64_t> argument_of_, output_of_;
  std::vector<uint32_t> scalars_;
  std::vector<Key> keys_;
};

}  // namespace tpu::runtime
