#pragma once

#include <span>
#include <vector>

#include "ir/node.h"
#include "shapes/node_positions.h"
#include "support/hash.h"

namespace tpu::shapes {

using ir::Numbers;

// The recorded nodes that some outputs need, in a canonical order with operands first. A node is
// known by its position in that order. The nodes of a region are among them, just before the node
// that has it, since their sizes may vary too.
//
// A trace's identity has two parts: the structure (ops, edges, dtypes, ranks, outputs) and the
// numbers (sizes and offsets). The values of scalars are in neither.
class Trace {
 public:
  // A value may be listed several times, and is then one output. A Check is computed, but is no
  // output.
  explicit Trace(std::vector<ir::Value> values);

  int32_t size() const { return static_cast<int32_t>(entries_.size()); }
  const ir::Node& operator[](int32_t position) const { return *entries_[position].node; }
  std::span<const int32_t> operands(int32_t position) const {
    const Entry& entry = entries_[position];
    return std::span(operands_).subspan(entry.first_operand, entry.node->operands.size());
  }

  // How many regions the node is inside.
  int32_t depth(int32_t position) const { return entries_[position].depth; }
  // A region's nodes run from its first parameter to the last of its parameters and results.
  struct Region {
    std::span<const int32_t> parameters, results;
  };
  Region region(int32_t position, int64_t index) const;

  // The positions of the nodes of some ops, and of the outputs.
  const std::vector<int32_t>& inputs() const { return inputs_; }
  const std::vector<int32_t>& scalars() const { return scalars_; }
  const std::vector<int32_t>& checks() const { return checks_; }
  const std::vector<int32_t>& collectives() const { return collectives_; }
  const std::vector<int32_t>& output_positions() const { return output_positions_; }

  // The positions of the nodes outside regions, in the order in which they were made.
  std::vector<int32_t> recording_order() const;

  const std::vector<ir::Value>& outputs() const { return outputs_; }
  // The place of `node` among the outputs, or among the checks; or -1.
  int32_t output_index(const ir::Node* node) const;
  int32_t check_index(const ir::Node* node) const;

  const Hash& structure() const { return structure_; }
  // A foreign function is another one at each size. Its family is in the structure, and the
  // function itself only here.
  const Hash& functions() const { return functions_; }
  // For each node in turn, its sizes and then its offsets.
  const Numbers& numbers() const { return numbers_; }
  int32_t first_number(int32_t position) const { return entries_[position].first_number; }
  // Adds to `hash` all that is structural about one node.
  void hash_structure(int32_t position, Hash& hash) const;

  // Which inputs nothing could reach any more, if each of `holders` gave up one reference to that
  // output or check. A program may overwrite the buffers of those; runtime/cut.cc explains
  // donation.
  std::vector<bool> find_donatable(std::span<const ir::Node* const> holders) const;

 private:
  struct Entry {
    const ir::Node* node;
    int32_t first_operand, first_number;
    // The references to the node that the trace accounts for.
    int32_t uses = 0;
    int32_t output_index = -1;
    int32_t depth;
  };

  int32_t visit(const ir::Node* root);
  int32_t append(const ir::Node* node, std::span<const int32_t> operands);
  void hash_attributes(int32_t position, Hash& hash) const;

  std::vector<Entry> entries_;
  // Of the outputs and of the nodes that have several references. Others are met only once.
  NodePositions positions_;
  // For each node its operands, and then the parameters and results of each of its regions.
  std::vector<int32_t> operands_;
  std::vector<int32_t> inputs_, scalars_, checks_, collectives_, output_positions_;
  std::vector<ir::Value> outputs_, check_nodes_;
  int32_t depth_ = 0;
  Hash structure_, functions_;
  Numbers numbers_;
};

}  // namespace tpu::shapes
