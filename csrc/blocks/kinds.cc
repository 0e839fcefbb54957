#include "blocks/kinds.h"

#include "ir/build/builder.h"

namespace tpu::blocks {
namespace {

using namespace ir;

bool has_own_offsets(const Sequence& sequence, int32_t position) {
  const Node& node = sequence.trace()[position];
  return has_offsets(node.op) && !sequence.is_word(position) &&
         node.operands[0].numel() <= INT32_MAX;
}

// TemplateBuilder::build takes the uses back in this order.
void collect_uses(const Sequence& sequence, int32_t position, Instance& instance) {
  const shapes::Trace& trace = sequence.trace();
  const auto add = [&](Use::Kind kind, int64_t value) {
    instance.uses.push_back({kind, static_cast<int32_t>(value),
                             kind == Use::Kind::Offset && trace[position].op == Op::Update});
    instance.kind.add(kind == Use::Kind::Inside ? value : ~static_cast<int64_t>(kind));
  };
  const Node& node = trace[position];
  if (sequence.is_word(position)) {
    const int64_t first = node.op == Op::Slice ? node.as<attr::Offsets>().start[0] : 0;
    for (int64_t i = 0; i < node.shape[0]; ++i) add(Use::Kind::Word, first + i);
    return;
  }
  const std::span operands = trace.operands(position);
  for (size_t i = 0; i < operands.size(); ++i) {
    const int32_t at = operands[i], inside = sequence.item(at) - instance.range.first;
    if (sequence.is_offset(position, i)) {
      add(Use::Kind::Offset, static_cast<int32_t>(trace[at].as<attr::Literal>().bits));
    } else if (sequence.floats(at)) {
      collect_uses(sequence, at, instance);
    } else {
      inside >= 0 ? add(Use::Kind::Inside, inside) : add(Use::Kind::Outside, at);
    }
  }
  if (!has_own_offsets(sequence, position)) return;
  for (const int64_t offset : node.as<attr::Offsets>().start) add(Use::Kind::Offset, offset);
}

class TemplateBuilder {
 public:
  TemplateBuilder(const Sequence& sequence, const std::vector<const Instance*>& instances,
                  bool moves_updates, Template& result)
      : sequence_(sequence), uses_(instances[0]->uses), result_(result), places_(uses_.size(), -1) {
    std::unordered_map<Hash, int32_t> known;
    for (int32_t i = 0; i < std::ssize(uses_); ++i) {
      if (uses_[i].kind == Use::Kind::Inside) continue;
      Hash column = Hash().add(static_cast<uint64_t>(uses_[i].kind));
      bool varies = moves_updates && uses_[i].is_of_update && uses_[i].value > 0;
      if (varies) column.add(i);
      for (const Instance* instance : instances) {
        column.add(instance->uses[i].value);
        varies = varies || instance->uses[i].value != uses_[i].value;
      }
      if (uses_[i].kind == Use::Kind::Offset && !varies) continue;
      std::vector<int32_t>& list =
          uses_[i].kind == Use::Kind::Outside ? result.parameters : result.words;
      const auto [entry, added] = known.try_emplace(column, list.size());
      if (added) list.push_back(i);
      places_[i] = entry->second;
    }
    for (const int32_t use : result.parameters) {
      const Node& given = sequence.trace()[uses_[use].value];
      result.graph.parameters.push_back(make(Op::Parameter, given.dtype, given.shape));
    }
    if (!result.words.empty())
      result.graph.parameters.push_back(
          make(Op::Parameter, DType::U32, {std::ssize(result.words)}));
  }

  const Value& add_item(int32_t position) { return items_.emplace_back(build(position)); }
  const Value& item(int32_t index) const { return items_[index]; }

 private:
  Value build(int32_t position) {
    const Node& node = sequence_.trace()[position];
    const OriginScope origin(node.origin);
    if (sequence_.is_word(position)) {
      // The two words of a wide scalar were given places side by side.
      next_ += node.shape[0];
      return narrow(result_.graph.parameters.back(), 0, places_[next_ - node.shape[0]],
                    node.shape[0]);
    }
    Values operands;
    const std::span positions = sequence_.trace().operands(position);
    for (size_t i = 0; i < positions.size(); ++i) {
      operands.push_back(sequence_.is_offset(position, i) ? next_offset()
                         : sequence_.floats(positions[i]) ? build(positions[i])
                                                          : next_source());
    }
    if (!has_own_offsets(sequence_, position)) return with_operands(node, std::move(operands));
    Values start;
    while (start.size() < node.shape.size()) start.push_back(next_offset());
    if (std::ranges::all_of(start, [](const Value& x) { return x->op == Op::Constant; }))
      return with_operands(node, std::move(operands));
    return node.op == Op::Slice ? dynamic_slice(operands[0], start, node.shape)
                                : dynamic_update(operands[0], operands[1], start);
  }

  Value next_source() {
    const int64_t use = next_++;
    return uses_[use].kind == Use::Kind::Inside ? items_[uses_[use].value]
                                                : result_.graph.parameters[places_[use]];
  }

  Value next_offset() {
    const int64_t use = next_++;
    if (places_[use] < 0) return integer_constant(uses_[use].value, DType::S32);
    return bitcast(reshape(narrow(result_.graph.parameters.back(), 0, places_[use], 1), {}),
                   DType::S32);
  }

  const Sequence& sequence_;
  const std::vector<Use>& uses_;
  Template& result_;
  // For each use, its parameter or word; or -1.
  std::vector<int32_t> places_;
  int64_t next_ = 0;
  std::vector<Value> items_;
};

}  // namespace

Instance::Instance(const Sequence& sequence, Range range) : range(range) {
  for (int32_t item = range.first; item < range.end; ++item) {
    kind.add(sequence.token(item));
    collect_uses(sequence, sequence.position(item), *this);
  }
}

Template::Template(const Sequence& sequence, const std::vector<const Instance*>& instances,
                   const std::vector<int32_t>& outputs, bool moves_updates) {
  TemplateBuilder builder(sequence, instances, moves_updates, *this);
  const auto [first, end] = instances[0]->range;
  Values violated;
  for (int32_t item = first; item < end; ++item) {
    const Value& value = builder.add_item(sequence.position(item));
    if (!sequence.is_flag(sequence.position(item))) continue;
    violated.push_back(value);
    flags.push_back(item - first);
  }
  for (const int32_t output : outputs) graph.results.push_back(builder.item(output));
  if (!violated.empty()) graph.results.push_back(concat(violated, 0));
}

}  // namespace tpu::blocks
