#pragma once

#include <atomic>
#include <memory>

#include "ir/attributes.h"
#include "support/error.h"

namespace tpu::ir {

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

// Nodes never change once built, but for their count of references. So any thread may read them
// without a lock, and any number of traces may hold one.
struct Node {
  Op op;
  DType dtype;
  mutable std::atomic<int32_t> references{0};
  Dims shape;
  Values operands;
  Attributes attributes;
  const char* origin;  // The PyTorch op that built the node, for messages.
  // Counts the nodes of the process in the order of their making, so an operand's is smaller.
  uint64_t serial;

  // Throws unless the op's attributes are of this type.
  template <class Fields>
  const Fields& as() const {
    return std::get<Fields>(attributes);
  }
};

// These build a node without checking it. Lowerings use ir/build/builder.h instead.
Value make(Op op, DType dtype, Dims shape, Values operands = {});
Value make(Op op, DType dtype, Dims shape, Values operands, Attributes attributes);
Value make_data(DType dtype, Dims shape, std::shared_ptr<Resource> resource);
// No node that exists has this serial or a later one.
uint64_t next_serial();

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
