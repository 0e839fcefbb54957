#include "shapes/trace.h"

#include "ir/graph.h"
#include "ir/node_memory.h"
#include "shapes/windows.h"

namespace tpu::shapes {

using namespace ir;

namespace {

bool is_shared(const Node* node) { return node->references.load(std::memory_order_relaxed) > 1; }

// Each step of a hash waits for the one before, so a word holds as much as it can.
inline Hash with_edges(Hash hash, const Node& node, std::span<const int32_t> operands) {
  const auto field = [](auto value, int shift) { return static_cast<uint64_t>(value) << shift; };
  hash.add(field(node.op, 0) | field(node.dtype, 8) | field(node.shape.size(), 16) |
           field(operands.size(), 32));
  for (size_t i = 0; i < operands.size(); i += 2)
    hash.add(field(operands[i], 0) | field(i + 1 < operands.size() ? operands[i + 1] : 0, 32));
  return hash;
}

bool has_structural_attributes(const Node& node) {
  return !std::holds_alternative<std::monostate>(node.attributes) && node.op != Op::Scalar &&
         node.op != Op::Data && !has_offsets(node.op);
}

void add_motion(Hash& hash, const Slide& slide) {
  hash.add(slide.stride).add(slide.dilation).add(slide.low).add(slide.input_dilation);
}

}  // namespace

Trace::Trace(std::vector<Value> values) {
  // A thread's traces are mostly alike, so the last one says how much room to make.
  struct Room {
    size_t entries = 32, operands = 256, numbers = 128, positions = 0;
  };
  thread_local Room latest;
  entries_.reserve(latest.entries);
  operands_.reserve(latest.operands);
  numbers_.reserve(latest.numbers);
  positions_.reserve(latest.positions);
  outputs_.reserve(values.size());
  output_positions_.reserve(values.size());
  for (Value& value : values) {
    const int32_t position = visit(value.node());
    Entry& entry = entries_[position];
    if (value->op == Op::Check) {
      ++entry.uses;
      check_nodes_.push_back(std::move(value));
      continue;
    }
    if (entry.output_index >= 0) continue;
    entry.output_index = static_cast<int32_t>(outputs_.size());
    ++entry.uses;
    outputs_.push_back(std::move(value));
    output_positions_.push_back(position);
  }
  structure_.add_all(output_positions_);
  latest = {entries_.size(), operands_.size(), numbers_.size(), positions_.size()};
}

int32_t Trace::visit(const Node* root) {
  if (const int32_t known = positions_.find(root); known >= 0) return known;
  struct Visit {
    const Node* node;
    int32_t next_operand;
    bool is_remembered;
  };
  InlineVector<Visit, 64> path{{root, 0, true}};
  // The positions of the operands that the nodes on the path have so far.
  InlineVector<int32_t, 128> found;
  while (!path.empty()) {
    auto& [node, next, is_remembered] = path.back();
    if (next < node->operands.size()) {
      const Node* operand = node->operands[next++].node();
      prefetch_earlier(operand);
      const bool shared = is_shared(operand);
      const int32_t known = shared ? positions_.find(operand) : -1;
      known >= 0 ? found.push_back(known) : path.push_back({operand, 0, shared});
      continue;
    }
    const int32_t position = append(node, {found.end() - next, found.end()});
    if (is_remembered) positions_.insert(node, position);
    for (int32_t operand = next; operand > 0; --operand) found.pop_back();
    found.push_back(position);
    path.pop_back();
  }
  return found[0];
}

int32_t Trace::append(const Node* node, std::span<const int32_t> operands) {
  std::vector<int32_t> nested;
  if (has_regions(node->op)) {
    ++depth_;
    for (const Graph* region : regions_of(*node)) {
      for (const Value& parameter : region->parameters) nested.push_back(visit(parameter.node()));
      for (const Value& result : region->results) nested.push_back(visit(result.node()));
    }
    --depth_;
  }
  const int32_t position = size();
  entries_.push_back({.node = node,
                      .first_operand = static_cast<int32_t>(operands_.size()),
                      .first_number = static_cast<int32_t>(numbers_.size()),
                      .depth = depth_});
  for (const int32_t operand : operands) {
    operands_.push_back(operand);
    ++entries_[operand].uses;
  }
  for (const int32_t value : nested) operands_.push_back(value);
  if (node->op == Op::Data) inputs_.push_back(position);
  if (node->op == Op::Scalar) scalars_.push_back(position);
  if (node->op == Op::Check) checks_.push_back(position);
  if (node->op == Op::Collective) collectives_.push_back(position);
  if (node->op == Op::Call) functions_.add(node->as<attr::Call>().function->id);

  structure_ = with_edges(structure_, *node, operands);
  if (has_structural_attributes(*node)) hash_attributes(position, structure_);
  for (const int64_t size : node->shape) numbers_.push_back(size);
  if (has_offsets(node->op)) {
    for (const int64_t offset : node->as<attr::Offsets>().start) numbers_.push_back(offset);
  }
  return position;
}

Trace::Region Trace::region(int32_t position, int64_t index) const {
  const std::span<const int32_t> own = operands(position);
  Region found{.results = own};
  for (const Graph* graph : regions_of((*this)[position]).slice(0, index + 1)) {
    found.parameters = {found.results.data() + found.results.size(), own.size()};
    found.results = {found.parameters.data() + own.size(), graph->results.size()};
  }
  return found;
}

std::vector<int32_t> Trace::recording_order() const {
  std::vector<std::pair<uint64_t, int32_t>> made;
  for (int32_t at = 0; at < size(); ++at) {
    if (depth(at) == 0) made.emplace_back((*this)[at].serial, at);
  }
  std::ranges::sort(made);
  const auto positions = made | std::views::values;
  return {positions.begin(), positions.end()};
}

int32_t Trace::output_index(const Node* node) const {
  const int32_t position = positions_.find(node);
  return position < 0 ? -1 : entries_[position].output_index;
}

int32_t Trace::check_index(const Node* node) const {
  const int32_t position = node->op == Op::Check ? positions_.find(node) : -1;
  if (position < 0) return -1;
  return static_cast<int32_t>(std::ranges::lower_bound(checks_, position) - checks_.begin());
}

void Trace::hash_structure(int32_t position, Hash& hash) const {
  const Node& node = (*this)[position];
  hash = with_edges(hash, node, operands(position));
  if (has_structural_attributes(node)) hash_attributes(position, hash);
}

void Trace::hash_attributes(int32_t position, Hash& hash) const {
  const Node& node = (*this)[position];
  if (has_regions(node.op)) {
    for (const int64_t index : {0, 1})
      hash.add_all(region(position, index).parameters).add_all(region(position, index).results);
  } else if (const auto* convolution = std::get_if<attr::Convolve>(&node.attributes)) {
    // The size of its window is that of the kernel.
    for (const Slide& slide : convolution->slides) add_motion(hash, slide);
    hash.add(static_cast<uint64_t>(convolution->precision))
        .add(convolution->channel_groups)
        .add(convolution->batch_groups);
  } else if (const auto* pool = std::get_if<attr::Pool>(&node.attributes)) {
    for (int64_t axis = -std::ssize(pool->slides); const Slide& slide : pool->slides) {
      is_global(slide, node.operands[0].size(axis++)) ? void(hash.add(0))
                                                      : add_motion(hash.add(slide.size), slide);
    }
    hash.add(static_cast<uint64_t>(pool->combiner));
  } else if (node.op == Op::Call) {
    hash.add(node.as<attr::Call>().function->family);
  } else {
    add_attributes(hash, node.attributes);
  }
}

// A node survives if it has a reference that the trace does not account for, or if a node that
// survives uses it.
//
// Other threads may be at work meanwhile. One that holds a node can take a reference to an operand
// and then let go of the node, but it has no way from an operand to its users. This reads the
// counts of users before those of their operands. So a reference that moves is seen either before
// it has moved or after, and is never missed.
std::vector<bool> Trace::find_donatable(std::span<const Node* const> holders) const {
  std::vector<int32_t> given_up(entries_.size());
  for (const Node* holder : holders) {
    if (const int32_t position = positions_.find(holder); position >= 0) ++given_up[position];
  }
  std::vector<uint8_t> survives(entries_.size());
  for (int32_t i = size() - 1; i >= 0; --i) {
    const Entry& entry = entries_[i];
    if (entry.node->references.load(std::memory_order_acquire) > entry.uses + given_up[i])
      survives[i] = 1;
    if (survives[i] == 0) continue;
    for (const int32_t operand : operands(i)) survives[operand] = 1;
  }
  std::vector<bool> donatable;
  donatable.reserve(inputs_.size());
  for (const int32_t input : inputs_) donatable.push_back(survives[input] == 0);
  return donatable;
}

}  // namespace tpu::shapes
