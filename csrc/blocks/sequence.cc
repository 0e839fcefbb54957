#include "blocks/sequence.h"

#include <numeric>

namespace tpu::blocks {
namespace {

using namespace ir;

// This also bounds the depth of all recursion over floats.
constexpr int32_t kLargestFloat = 32;
constexpr int64_t kLeastSpareBytes = 64 << 10;

bool is_view(Op op) {
  return op == Op::Constant || op == Op::Iota || op == Op::Reshape || op == Op::Transpose ||
         op == Op::Broadcast || op == Op::Bitcast || op == Op::Slice || op == Op::DynamicSlice;
}

bool is_cheap(Op op) {
  const bool is_transcendental =
      (op >= Op::Exp && op <= Op::ErfInv) || op == Op::Pow || op == Op::Atan2;
  return is_elementwise(op) && !is_transcendental && op != Op::Threefry;
}

bool is_reordered(Op op) { return is_elementwise(op) || is_view(op) || op == Op::Reduce; }

Hash type_hash(const Node& node) {
  return Hash().add(static_cast<uint64_t>(node.dtype)).add_all(node.shape);
}

}  // namespace

Sequence::Sequence(const Graph& graph, int64_t first_flag, const Node* pack)
    : trace_(graph.results), first_flag_(first_flag), pack_(pack), nodes_(trace_.size()) {
  for (int32_t i = 0; const int32_t at : trace_.output_positions()) nodes_[at].result = i++;
  find_reads();
  std::vector<std::pair<std::pair<uint64_t, int64_t>, int32_t>> recorded;
  for (int32_t at = 0; at < trace_.size(); ++at) {
    const Node& node = trace_[at];
    if (trace_.depth(at) > 0 || (node.op == Op::Parameter && &node != pack_)) continue;
    classify(at);
    if (floats(at)) continue;
    // The results of a node follow it directly, since no boundary can come between them.
    recorded.push_back({node.op == Op::Result
                            ? std::pair(node.operands[0]->serial, node.as<attr::Result>().index)
                            : std::pair(node.serial, int64_t{-1}),
                        at});
  }
  std::ranges::sort(recorded);
  for (const auto& [time, at] : recorded) {
    nodes_[at].item = size();
    items_.push_back(at);
  }
  for (int32_t first = 0, end = 0; end <= size(); ++end) {
    if (end < size() && is_reordered(trace_[items_[end]].op)) continue;
    if (end - first > 2) gather_flows(first, end);
    first = end + 1;
  }
}

bool Sequence::is_word(int32_t position) const {
  const Node& node = trace_[position];
  return (node.op == Op::Slice ? node.operands[0].node() : &node) == pack_;
}

bool Sequence::is_offset(int32_t position, size_t operand) const {
  const Node& node = trace_[position];
  const bool is_start = (node.op == Op::DynamicSlice && operand >= 1) ||
                        (node.op == Op::DynamicUpdate && operand >= 2);
  const int32_t at = trace_.operands(position)[operand];
  return is_start && floats(at) && trace_[at].op == Op::Constant && trace_[at].dtype == DType::S32;
}

void Sequence::find_reads() {
  for (int32_t at = trace_.size() - 1; at >= 0; --at) {
    const Node& node = trace_[at];
    const bool passes_on = node.op == Op::Reshape;
    for (const int32_t operand : trace_.operands(at)) {
      nodes_[operand].readers += passes_on ? nodes_[at].readers : 1;
      nodes_[operand].is_read_by_elements &=
          passes_on ? nodes_[at].is_read_by_elements : is_elementwise(node.op);
    }
  }
}

// Of a value that is cheap to make from one other, such as x / 2 or a product plus its bias, and
// that several elementwise ops read. One program would fuse it into each. Blocks must do so too, or
// they would store it for the backward pass beside its source.
bool Sequence::is_spare_copy(int32_t position) const {
  const Facts& facts = nodes_[position];
  const int64_t bytes = bytes_of(trace_[position]);
  return bytes >= kLeastSpareBytes && 8 * facts.source_bytes <= 9 * bytes &&
         facts.is_read_by_elements && facts.readers > 1;
}

void Sequence::classify(int32_t position) {
  const Node& node = trace_[position];
  Facts& facts = nodes_[position];
  Hash hash = type_hash(node).add(static_cast<uint64_t>(node.op) << 1 | is_flag(position));
  // Offsets that vary are passed in 32 bits.
  if (!has_offsets(node.op) || node.operands[0].numel() > INT32_MAX)
    add_attributes(hash, node.attributes);
  facts.tree_size = 1;
  const std::span operands = trace_.operands(position);
  for (size_t i = 0; i < operands.size() && !is_word(position); ++i) {
    const Facts& operand = nodes_[operands[i]];
    hash.add(is_offset(position, i) ? 0
             : operand.floats       ? operand.token
                                    : type_hash(trace_[operands[i]]).word());
    facts.tree_size += operand.tree_size * operand.floats;
    facts.source_bytes +=
        operand.floats ? operand.source_bytes : std::max<int64_t>(bytes_of(trace_[operands[i]]), 1);
  }
  facts.token = hash.word();
  const bool is_worth_remaking =
      is_word(position) || is_view(node.op) ||
      (is_cheap(node.op) && (8 * facts.source_bytes <= bytes_of(node) || is_spare_copy(position)));
  facts.floats = is_worth_remaking && facts.tree_size <= kLargestFloat && facts.result < 0;
}

// A flow is a set of items that are connected by values of one size, or by reducing those. Each
// moves to where its last item is, unless something before that needs it. One that shares at most
// single numbers with the other flows joins the first that is just like it.
void Sequence::gather_flows(int32_t first, int32_t end) {
  const auto local = [&](int32_t position) {
    return item(position) >= first ? item(position) - first : -1;
  };
  // The root of each set is its last item.
  std::vector<int32_t> flow(end - first);
  std::iota(flow.begin(), flow.end(), 0);
  const auto root = [&](int32_t i) {
    while (flow[i] != i) i = flow[i] = flow[flow[i]];
    return i;
  };
  for (int32_t i = 0; i < end - first; ++i) {
    const int32_t at = items_[first + i];
    if (is_flag(at) && i > 0) flow[root(i - 1)] = i;
    for_each_source(at, [&](int32_t source) {
      const bool flows =
          trace_[at].op == Op::Reduce || product(trace_[source].shape) == product(trace_[at].shape);
      if (local(source) >= 0 && flows) flow[root(local(source))] = i;
    });
  }
  std::vector<int32_t> order(flow.size());
  std::iota(order.begin(), order.end(), 0);

  std::vector<Hash> signatures(flow.size());
  std::vector<bool> is_tied(flow.size());
  for (const int32_t i : order) {
    signatures[root(i)].add(token(first + i));
    for_each_source(items_[first + i], [&](int32_t source) {
      if (local(source) < 0 || root(local(source)) == root(i)) return;
      is_tied[root(local(source))] = true;
      if (product(trace_[source].shape) > 1) is_tied[root(i)] = true;
    });
  }
  std::unordered_map<Hash, int32_t> first_alike;
  std::vector<int32_t> place = order;
  for (const int32_t i : order) {
    if (root(i) == i && !is_tied[i])
      place[i] = first_alike.try_emplace(signatures[i], i).first->second;
  }
  std::ranges::stable_sort(order, {},
                           [&](int32_t i) { return std::pair(place[root(i)], root(i)); });

  std::vector<int32_t> placed, wanted;
  std::vector<bool> is_placed(order.size());
  for (const int32_t next : order) {
    for (wanted.push_back(next); !wanted.empty();) {
      const int32_t i = wanted.back();
      const size_t waiting = wanted.size();
      if (!is_placed[i]) {
        for_each_source(items_[first + i], [&](int32_t source) {
          if (local(source) >= 0 && !is_placed[local(source)]) wanted.push_back(local(source));
        });
      }
      if (wanted.size() > waiting) continue;
      wanted.pop_back();
      if (!is_placed[i]) placed.push_back(items_[first + i]);
      is_placed[i] = true;
    }
  }
  for (int32_t i = first; const int32_t at : placed) {
    nodes_[at].item = i;
    items_[i++] = at;
  }
}

}  // namespace tpu::blocks
