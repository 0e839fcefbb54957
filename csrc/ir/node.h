#pragma once

#include <atomic>
#include <memory>

#include "ir/op.h"
#include "support/error.h"
#include "support/inline_vector.h"

namespace tpu::ir {

using Dims = InlineVector<int64_t, 5>;

inline int64_t product(const Dims& dims) {
  int64_t result = 1;
  for (const int64_t size : dims) result *= size;
  return result;
}

// 0, 1, ..., count - 1.
Dims all_axes(int64_t count);
// The items of `dims` at `axes`, and those not at `axes`.
Dims select_axes(const Dims& dims, const Dims& axes);
Dims remove_axes(const Dims& dims, const Dims& axes);
Dims row_major_strides(const Dims& shape);

// Calls visit(row, offset) for each row along the last axis of `shape`, laid out with `strides`.
template <class Visit>
void for_each_row(const Dims& shape, const Dims& strides, const Visit& visit) {
  const int64_t rows = product(shape.slice(0, shape.size() - 1));
  for (int64_t row = 0; row < rows; ++row) {
    int64_t offset = 0;
    for (int64_t axis = shape.size() - 2, rest = row; axis >= 0; rest /= shape[axis--]) {
      offset += rest % shape[axis] * strides[axis];
    }
    visit(row, offset);
  }
}

// What an Op::Data node stands for. Only the runtime knows what is inside.
class Resource {
 public:
  virtual ~Resource() = default;
};

struct Node;

// A counted reference to a node. Graphs of any depth are destroyed without recursion.
class Value {
 public:
  Value() = default;
  explicit Value(const Node* node);
  Value(const Value& other) : Value(other.node_) {}
  Value(Value&& other) noexcept : node_(std::exchange(other.node_, nullptr)) {}
  Value& operator=(Value other) noexcept {
    std::swap(node_, other.node_);
    return *this;
  }
  ~Value();

  explicit operator bool() const { return node_ != nullptr; }
  const Node* node() const { return node_; }
  const Node* operator->() const;

  DType dtype() const;
  const Dims& shape() const;
  int64_t rank() const { return shape().size(); }
  // A negative axis counts from the end.
  int64_t size(int64_t axis) const { return shape()[axis < 0 ? axis + rank() : axis]; }
  int64_t numel() const { return product(shape()); }
  int64_t bytes() const { return numel() * width(dtype()); }

 private:
  static void destroy(const Node* node) noexcept;

  const Node* node_ = nullptr;
};

using Values = InlineVector<Value, 3>;

// Nodes never change once built, so any thread may read them without a lock.
struct Node {
  Op op;
  DType dtype;
  mutable std::atomic<int32_t> references{0};
  Dims shape;
  Values operands;
  Dims attributes;
  std::unique_ptr<Resource> resource;
  const char* origin;  // The PyTorch op that built the node, for messages.

  // Reductions, scans and scatters list a combiner and then axes.
  Op combiner() const { return static_cast<Op>(attributes[0]); }
  Dims combined_axes() const { return attributes.slice(1, attributes.size()); }

  // Scratch space of ir::Trace.
  mutable uint64_t trace_id = 0;
  mutable int32_t trace_position = 0;
};

// Builds a node without checking it. Lowerings use ir/build/builder.h instead.
Value make(Op op, DType dtype, Dims shape, Values operands = {}, Dims attributes = {},
           std::unique_ptr<Resource> resource = nullptr);

// Names the origin of the nodes that this thread builds while it lives. `name` is not copied.
class OriginScope {
 public:
  explicit OriginScope(const char* name);
  OriginScope(const OriginScope&) = delete;
  OriginScope& operator=(const OriginScope&) = delete;
  ~OriginScope();

 private:
  const char* previous_;
};

const char* current_origin();

inline Value::Value(const Node* node) : node_(node) {
  if (node_ != nullptr) node_->references.fetch_add(1, std::memory_order_relaxed);
}

inline Value::~Value() {
  if (node_ != nullptr && node_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
    destroy(node_);
  }
}

inline const Node* Value::operator->() const {
  // An optional argument that an op turns out to need.
  TPU_REQUIRE(node_ != nullptr, "expected a tensor, but got None");
  return node_;
}

inline DType Value::dtype() const { return (*this)->dtype; }
inline const Dims& Value::shape() const { return (*this)->shape; }

}  // namespace tpu::ir
