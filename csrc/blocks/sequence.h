// A closed graph as a line of items, in which what repeats stands together.
#pragma once

#include "ir/graph.h"
#include "shapes/trace.h"

namespace tpu::blocks {

// Views, constants and whatever is cheap to make from much less data, or is better made again than
// stored, *float*: each block that needs one builds it for itself. Every other node is an *item*,
// and belongs to one block.
//
// Items keep the order of their recording, which has a layer's backward pass next to its weight
// gradients, and frees memory as eager PyTorch would. The exception is a stretch of elementwise
// work, where items that flow into one another are put together. That turns an optimiser, which
// takes one op at a time over all parameters, into one update after another, by shape.
class Sequence {
 public:
  // The results of `graph` must be distinct, and no parameters. Those from `first_flag` on are the
  // flags of checks. `pack` is the parameter that holds the scalars, or null.
  Sequence(const ir::Graph& graph, int64_t first_flag, const ir::Node* pack);

  const shapes::Trace& trace() const { return trace_; }
  int32_t size() const { return static_cast<int32_t>(items_.size()); }
  // From an item to its position in the trace and back; -1 for a position that is no item.
  int32_t position(int32_t item) const { return items_[item]; }
  int32_t item(int32_t position) const { return nodes_[position].item; }

  bool floats(int32_t position) const { return nodes_[position].floats; }
  // Whether it is the pack, or a slice of it.
  bool is_word(int32_t position) const;
  // Whether that operand is a constant offset of a dynamic slice or update.
  bool is_offset(int32_t position, size_t operand) const;
  // Its place among the results of the graph, or -1.
  int32_t result_index(int32_t position) const { return nodes_[position].result; }
  bool is_flag(int32_t position) const { return result_index(position) >= first_flag_; }

  // See ir::attr::Call.
  bool stands_alone(int32_t item) const {
    const auto* call = std::get_if<ir::attr::Call>(&trace_[position(item)].attributes);
    return call != nullptr && call->stands_alone;
  }
  // Equal for items that do the same, whatever they do it to and at whatever offsets.
  uint64_t token(int32_t item) const { return nodes_[items_[item]].token; }
  // Calls `visit` with the position of each item or parameter that a node reads, through floats.
  template <class Visit>
  void for_each_source(int32_t position, const Visit& visit) const {
    for (const int32_t operand : trace_.operands(position)) {
      if (!floats(operand)) {
        visit(operand);
      } else if (nodes_[operand].source_bytes > 0) {
        for_each_source(operand, visit);
      }
    }
  }

 private:
  struct Facts {
    uint64_t token = 0;
    // Of a float: the bytes that it is made from, and its count of nodes as a tree.
    int64_t source_bytes = 0;
    int32_t tree_size = 0;
    int32_t item = -1, result = -1;
    // Of the nodes that read it, itself or reshaped: their count, and whether all are elementwise.
    int32_t readers = 0;
    bool is_read_by_elements = true;
    bool floats = false;
  };

  void find_reads();
  bool is_spare_copy(int32_t position) const;
  void classify(int32_t position);
  void gather_flows(int32_t first, int32_t end);

  shapes::Trace trace_;
  int64_t first_flag_;
  const ir::Node* pack_;
  std::vector<Facts> nodes_;
  std::vector<int32_t> items_;
};

inline int64_t bytes_of(const ir::Node& node) {
  return ir::product(node.shape) * width(node.dtype);
}

}  // namespace tpu::blocks
