#include "shapes/loop_family.h"

#include <set>

#include "shapes/size_classes.h"

namespace tpu::shapes {
namespace {

using namespace ir;

constexpr int64_t kLeastSteps = 3;
// A size counts as fixed again once this many members have agreed on it.
constexpr size_t kRemembered = 8;

uint32_t kind_of(const Node& node) {
  return static_cast<uint32_t>(node.op) << 24 | static_cast<uint32_t>(node.dtype) << 16 |
         static_cast<uint32_t>(node.shape.size()) << 8;
}

// The sizes and offsets of one trace, by role.
class Roles {
 public:
  explicit Roles(const Trace& trace)
      : trace_(trace), classes_(find_size_classes(trace)), roles_(classes_.size()) {
    std::unordered_set<uint64_t> seen;
    for (int32_t at = 0; at < trace.size(); ++at) {
      for (int32_t axis = 0; axis < trace[at].shape.size(); ++axis) {
        const int32_t owner = class_of(at, axis);
        const uint32_t place = kind_of(trace[at]) | axis;
        if (seen.insert(static_cast<uint64_t>(owner) << 32 | place).second)
          roles_[owner] += Hash().add(place).word();
      }
    }
  }

  int32_t class_of(int32_t position, int64_t axis) const {
    return classes_[trace_.first_number(position) + axis];
  }
  uint64_t of_size(int32_t position, int64_t axis) const {
    return roles_[class_of(position, axis)];
  }

  struct Offset {
    int64_t number;
    uint64_t role;
    // The nodes that have the whole axis and the part of it.
    int32_t whole, part;
    int64_t axis;
  };
  // Those of the axes that a Slice or an Update takes only a part of.
  std::vector<Offset> offsets() const {
    std::vector<Offset> all;
    for (int32_t at = 0; at < trace_.size(); ++at) {
      if (!has_offsets(trace_[at].op)) continue;
      const int32_t whole = trace_.operands(at)[0],
                    part = trace_[at].op == Op::Slice ? at : trace_.operands(at)[1];
      const int64_t rank = trace_[at].shape.size();
      for (int64_t axis = 0; axis < rank; ++axis) {
        if (class_of(whole, axis) == class_of(part, axis)) continue;
        all.push_back({trace_.first_number(at) + rank + axis,
                       Hash().add(of_size(whole, axis)).add(of_size(part, axis)).word(), whole,
                       part, axis});
      }
    }
    return all;
  }

  LoopFamily::Observation observe() const {
    LoopFamily::Observation seen;
    const auto note_steps = [&](uint64_t role, int64_t count) {
      if (count >= kLeastSteps) seen.steps[role] = std::max(seen.steps[role], count);
    };
    for (int32_t at = 0; at < trace_.size(); ++at) {
      const Node& node = trace_[at];
      for (int64_t axis = 0; axis < node.shape.size(); ++axis)
        seen.sizes[of_size(at, axis)].insert(node.shape[axis]);
      if (node.op == Op::Concat)
        note_steps(of_size(at, node.as<attr::Concat>().axis), node.operands.size());
    }
    for (const Offset& offset : offsets()) {
      auto& starts = seen.offsets[offset.role];
      starts.insert(trace_.numbers()[offset.number]);
      note_steps(of_size(offset.whole, offset.axis), std::ssize(starts));
    }
    return seen;
  }

 private:
  const Trace& trace_;
  std::vector<int32_t> classes_;
  // By the number that stands for a class.
  std::vector<uint64_t> roles_;
};

// Whether `map` has the role, and something there that `differs`.
template <class Map>
bool has_other(const Map& map, uint64_t role, const auto& differs) {
  const auto found = map.find(role);
  return found != map.end() && differs(found->second);
}

bool tells_apart(const LoopFamily::Observation& seen, uint64_t a, uint64_t b) {
  return seen.sizes.contains(a) && has_other(seen.sizes, b, [&](const auto& sizes) {
           return std::ranges::none_of(seen.sizes.at(a),
                                       [&](int64_t size) { return sizes.contains(size); });
         });
}

}  // namespace

std::optional<Hash> family_of(const Trace& trace) {
  std::set<uint32_t> kinds;
  std::unordered_set<Hash> starts;
  bool walks = false;
  for (int32_t at = 0; at < trace.size(); ++at) {
    const Node& node = trace[at];
    kinds.insert(kind_of(node));
    if (has_offsets(node.op) && !walks)
      starts.insert(Hash().add_all(node.as<attr::Offsets>().start));
    walks = walks || std::ssize(starts) >= kLeastSteps ||
            (node.op == Op::Concat && node.operands.size() >= kLeastSteps);
  }
  return walks ? std::optional(Hash().add_all(kinds)) : std::nullopt;
}

std::optional<LoopFamily::Member> LoopFamily::observe(const Trace& trace) {
  const Roles roles(trace);
  if (recent_.size() == kRemembered) recent_.pop_front();
  const Observation& now = recent_.emplace_back(roles.observe());
  for (const Observation& before : recent_) {
    for (const auto& [role, steps] : now.steps) {
      follows_sizes_ =
          follows_sizes_ ||
          (has_other(before.steps, role, [&](int64_t other) { return other != steps; }) &&
           before.sizes.at(role) != now.sizes.at(role));
    }
  }
  if (!follows_sizes_) return std::nullopt;

  Member member{trace.numbers()};
  std::unordered_map<int32_t, Term> term_of_class;
  // Of each symbol: its size, and the role in which it was first seen.
  std::vector<std::pair<int64_t, uint64_t>> symbols;
  // Equal sizes share a symbol, or reshapes could not tell that they only merge and split axes. But
  // those that have differed before are equal by chance.
  const auto symbol_for = [&](int64_t size, uint64_t role) {
    const auto is_same = [&](const auto& other) {
      return other.first == size && std::ranges::none_of(recent_, [&](const Observation& before) {
               return tells_apart(before, role, other.second);
             });
    };
    const int64_t index = std::ranges::find_if(symbols, is_same) - symbols.begin();
    if (index == std::ssize(symbols)) symbols.emplace_back(size, role);
    return symbol(index);
  };
  const auto assign = [&](int32_t at) {
    for (int64_t axis = 0; axis < trace[at].shape.size(); ++axis) {
      const int64_t size = trace[at].shape[axis];
      const auto [entry, is_new] = term_of_class.try_emplace(roles.class_of(at, axis), size);
      const auto lacks_it = [&](const Observation& before) {
        return has_other(before.sizes, roles.of_size(at, axis),
                         [&](const auto& sizes) { return !sizes.contains(size); });
      };
      if (is_new && size > 1 && std::ranges::any_of(recent_, lacks_it))
        entry->second = symbol_for(size, roles.of_size(at, axis));
      member.pattern[trace.first_number(at) + axis] = entry->second;
    }
  };
  for (const int32_t at : trace.recording_order()) assign(at);
  for (int32_t at = 0; at < trace.size(); ++at) {
    if (trace.depth(at) > 0) assign(at);
  }
  member.size_count = std::ssize(symbols);
  if (member.size_count == 0) return std::nullopt;

  std::unordered_set<uint64_t> moving;
  for (const auto& [role, starts] : now.offsets) {
    for (const Observation& before : recent_) {
      if (has_other(before.offsets, role, [&](const auto& others) { return others != starts; }))
        moving.insert(role);
    }
  }
  int64_t count = member.size_count;
  for (const Roles::Offset& offset : roles.offsets()) {
    if (moving.contains(offset.role)) member.pattern[offset.number] = symbol(count++);
  }
  return member;
}

}  // namespace tpu::shapes
