#include "shapes/trace.h"

namespace tpu::ir {
namespace {

std::atomic<uint64_t> next_trace_id{1};

}  // namespace

Trace::Trace(const std::vector<const Node*>& holders, bool donate) : id_(next_trace_id++) {
  for (const Node* holder : holders) visit(holder);
  output_index_.assign(nodes_.size(), -1);
  for (const Node* holder : holders) {
    int32_t& index = output_index_[position(holder)];
    if (index >= 0) continue;
    index = static_cast<int32_t>(outputs_.size());
    outputs_.emplace_back(holder);
    ++uses_[position(holder)];
    structure_.add(position(holder));
  }
  donatable_ = donate ? find_donatable(holders) : std::vector<bool>(inputs_.size());
  structure_.add(outputs_.size());
}

void Trace::visit(const Node* root) {
  InlineVector<std::pair<const Node*, int64_t>, 64> path;
  if (root->trace_id != id_) path.push_back({root, 0});
  while (!path.empty()) {
    auto& [node, next] = path.back();
    if (next == node->operands.size()) {
      append(node);
      path.pop_back();
    } else if (const Node* operand = node->operands[next++].node(); operand->trace_id != id_) {
      path.push_back({operand, 0});
    }
  }
}

void Trace::append(const Node* node) {
  node->trace_id = id_;
  node->trace_position = static_cast<int32_t>(nodes_.size());
  nodes_.push_back(node);
  uses_.push_back(0);
  for (const Value& operand : node->operands) ++uses_[position(operand.node())];
  if (node->op == Op::Data) inputs_.push_back(node);
  if (node->op == Op::Scalar) scalars_.push_back(node);
  if (node->op == Op::Check) checks_.push_back(node);
  if (node->op == Op::Collective) collectives_.push_back(node);

  hash_structure(*node, structure_);
  first_number_.push_back(static_cast<int32_t>(numbers_.size()));
  for (const int64_t size : node->shape) numbers_.push_back(size);
  if (has_offsets(node->op)) {
    for (const int64_t offset : node->attributes) numbers_.push_back(offset);
  }
}

void Trace::hash_structure(const Node& node, Hash& hash) {
  const auto field = [](auto value, int shift) { return static_cast<uint64_t>(value) << shift; };
  hash.add(field(node.op, 0) | field(node.dtype, 8) | field(node.shape.size(), 16) |
           field(node.attributes.size(), 28) | field(node.operands.size(), 40));
  for (const Value& operand : node.operands) hash.add(position(operand.node()));
  if (node.op == Op::Scalar || has_offsets(node.op)) return;
  for (const int64_t attribute : node.attributes) hash.add(attribute);
}

std::vector<bool> Trace::find_donatable(const std::vector<const Node*>& holders) const {
  std::vector<int32_t> known = uses_;
  for (const Node* holder : holders) {
    if (output_index(holder) >= 0) ++known[position(holder)];
  }
  // Consumers come before their operands here. Another thread can only move its reference in
  // that direction, so it cannot slip past.
  std::vector<bool> survives(nodes_.size());
  for (int64_t i = std::ssize(nodes_) - 1; i >= 0; --i) {
    if (nodes_[i]->references.load(std::memory_order_acquire) > known[i]) survives[i] = true;
    if (!survives[i]) continue;
    for (const Value& operand : nodes_[i]->operands) survives[position(operand.node())] = true;
  }
  std::vector<bool> donatable;
  donatable.reserve(inputs_.size());
  for (const Node* input : inputs_) donatable.push_back(!survives[position(input)]);
  return donatable;
}

}  // namespace tpu::ir
