// The geometry of views: which elements of a stored value some sizes, strides and offset name.
#pragma once

#include "ir/node.h"

namespace tpu::device {

struct Geometry {
  ir::Dims sizes, strides;
  int64_t offset = 0;

  // The axes that move through memory, the slowest first.
  ir::Dims memory_order() const;
};

// A view, decoded into slices and reshapes where that is possible and into a gather where not.
// Other sizes and offsets give the same steps, so that programs keep their structure.
class ViewDecoder {
 public:
  ViewDecoder(const ir::Dims& stored_shape, const Geometry& view);

  ir::Value read(const ir::Value& stored) const;
  // Gives what is stored after `value`, of the view's sizes, is written through the view.
  ir::Value write(const ir::Value& stored, const ir::Value& value) const;

  // Lays `value` out as a view that covers its storage keeps it.
  static ir::Value in_memory_order(const ir::Value& value, const Geometry& view);

 private:
  // Reshapes to `outer`, extends it with zeros to `room`, and slices `inner` at `start`.
  struct Step {
    ir::Dims outer, room, start, inner;
  };
  struct Run {
    int64_t size, stride;
  };
  using Runs = InlineVector<Run, 5>;

  bool decode_box(ir::Dims shape, const Runs& runs);
  void decode_nested(int64_t stored_count, const Runs& runs);
  ir::Value positions(int64_t stored_count) const;

  const Geometry& view_;
  ir::Dims order_;
  InlineVector<Step, 1> steps_;
};

}  // namespace tpu::device
