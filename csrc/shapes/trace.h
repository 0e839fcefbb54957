#pragma once

#include <vector>

#include "ir/node.h"
#include "support/hash.h"

namespace tpu::ir {

using Numbers = std::vector<int64_t>;

// The recorded nodes that some outputs need, in a canonical order. Its identity has two parts:
// the structure (ops, edges, dtypes, ranks, outputs) and the numbers (sizes and offsets).
// The values of scalars are in neither.
//
// A trace marks the nodes that it visits, so only the newest trace of a node may be used.
class Trace {
 public:
  // `holders` lists each output once for every reference to it that will be replaced by its
  // result. Inputs that nothing else will then reach are donatable.
  Trace(const std::vector<const Node*>& holders, bool donate);

  const std::vector<const Node*>& nodes() const { return nodes_; }
  const std::vector<const Node*>& inputs() const { return inputs_; }
  const std::vector<const Node*>& scalars() const { return scalars_; }
  const std::vector<const Node*>& checks() const { return checks_; }
  const std::vector<const Node*>& collectives() const { return collectives_; }
  const std::vector<Value>& outputs() const { return outputs_; }
  const std::vector<bool>& donatable() const { return donatable_; }

  void allow_donation(int64_t input) { donatable_[input] = true; }

  const Hash& structure() const { return structure_; }
  // For each node in turn, its sizes and then its offsets.
  const Numbers& numbers() const { return numbers_; }

  static int32_t position(const Node* node) { return node->trace_position; }
  int32_t first_number(const Node* node) const { return first_number_[position(node)]; }
  // The place of `node` among the outputs, or -1.
  int32_t output_index(const Node* node) const {
    return node->trace_id == id_ ? output_index_[position(node)] : -1;
  }

  // Which inputs would be unreachable if `holders` were replaced now.
  std::vector<bool> find_donatable(const std::vector<const Node*>& holders) const;

  // Adds to `hash` all that is structural about `node`.
  static void hash_structure(const Node& node, Hash& hash);

 private:
  void visit(const Node* root);
  void append(const Node* node);

  uint64_t id_;
  std::vector<const Node*> nodes_, inputs_, scalars_, checks_, collectives_;
  std::vector<Value> outputs_;
  std::vector<int32_t> uses_, first_number_, output_index_;
  std::vector<bool> donatable_;
  Hash structure_;
  Numbers numbers_;
};

}  // namespace tpu::ir
