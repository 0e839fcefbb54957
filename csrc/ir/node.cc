#include "ir/node.h"

#include "ir/node_memory.h"

namespace tpu::ir {
namespace {

thread_local const char* origin = "";

}  // namespace

Dims all_axes(int64_t count) {
  Dims axes;
  for (int64_t axis = 0; axis < count; ++axis) axes.push_back(axis);
  return axes;
}

Dims select_axes(const Dims& dims, const Dims& axes) {
  Dims selected;
  for (const int64_t axis : axes) selected.push_back(dims[axis]);
  return selected;
}

Dims remove_axes(const Dims& dims, const Dims& axes) {
  Dims rest;
  for (int64_t axis = 0; axis < dims.size(); ++axis) {
    if (!axes.contains(axis)) rest.push_back(dims[axis]);
  }
  return rest;
}

Dims row_major_strides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (int64_t axis = shape.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return strides;
}

void Value::destroy(const Node* node) noexcept {
  InlineVector<const Node*, 16> dead{node};
  while (!dead.empty()) {
    auto* next = const_cast<Node*>(dead.back());
    dead.pop_back();
    for (Value& operand : next->operands) {
      const Node* released = std::exchange(operand.node_, nullptr);
      if (released->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
        dead.push_back(released);
      }
    }
    const bool lasting = next->op == Op::Data;
    std::destroy_at(next);
    lasting ? ::operator delete(next) : give_node_memory(next);
  }
}

Value make(Op op, DType dtype, Dims shape, Values operands, Dims attributes,
           std::unique_ptr<Resource> resource) {
  // Buffers outlive their step.
  void* memory = op == Op::Data ? ::operator new(sizeof(Node)) : take_node_memory();
  return Value(new (memory) Node{.op = op,
                                 .dtype = dtype,
                                 .shape = std::move(shape),
                                 .operands = std::move(operands),
                                 .attributes = std::move(attributes),
                                 .resource = std::move(resource),
                                 .origin = origin});
}

OriginScope::OriginScope(const char* name) : previous_(std::exchange(origin, name)) {}
OriginScope::~OriginScope() { origin = previous_; }

const char* current_origin() { return origin; }

}  // namespace tpu::ir
