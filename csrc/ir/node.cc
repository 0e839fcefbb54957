#include "ir/node.h"

#include "ir/node_memory.h"

namespace tpu::ir {
namespace {

thread_local const char* origin = "";
std::atomic<uint64_t> serials{0};

uint64_t take_serial() { return serials.fetch_add(1, std::memory_order_relaxed); }

}  // namespace

void Value::destroy(const Node* node) noexcept {
  InlineVector<const Node*, 16> dead{node};
  while (!dead.empty()) {
    auto* next = const_cast<Node*>(dead.back());
    dead.pop_back();
    prefetch_earlier(next);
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

Value make(Op op, DType dtype, Dims shape, Values operands) {
  return Value(new (take_node_memory()) Node{.op = op,
                                             .dtype = dtype,
                                             .shape = std::move(shape),
                                             .operands = std::move(operands),
                                             .origin = origin,
                                             .serial = take_serial()});
}

Value make(Op op, DType dtype, Dims shape, Values operands, Attributes attributes) {
  return Value(new (take_node_memory()) Node{.op = op,
                                             .dtype = dtype,
                                             .shape = std::move(shape),
                                             .operands = std::move(operands),
                                             .attributes = std::move(attributes),
                                             .origin = origin,
                                             .serial = take_serial()});
}

// Buffers outlive their step, so these would keep its memory from being reused.
Value make_data(DType dtype, Dims shape, std::shared_ptr<Resource> resource) {
  return Value(new (::operator new(sizeof(Node)))
                   Node{.op = Op::Data,
                        .dtype = dtype,
                        .shape = std::move(shape),
                        .attributes = attr::Data{std::move(resource)},
                        .origin = origin,
                        .serial = take_serial()});
}

uint64_t next_serial() { return serials.load(std::memory_order_relaxed); }

OriginScope::OriginScope(const char* name) : previous_(std::exchange(origin, name)) {}
OriginScope::~OriginScope() { origin = previous_; }

const char* current_origin() { return origin; }

}  // namespace tpu::ir
