#pragma once

#include "blocks/repeats.h"

namespace tpu::blocks {

// What one range of items reads. Its floats are walked as trees, so all ranges with the same
// tokens have a list of the same length, which corresponds entry by entry.
struct Use {
  enum class Kind : uint8_t {
    // An item of the range, counted from its first.
    Inside,
    // The position of an earlier item, or of a parameter.
    Outside,
    // The place of a word in the pack.
    Word,
    Offset
  };
  Kind kind;
  int32_t value;
  // Of an offset: whether it is where an update writes.
  bool is_of_update = false;
};

struct Instance {
  Instance(const Sequence& sequence, Range range);

  Range range;
  std::vector<Use> uses;
  // Equal for instances that one graph can compute: they differ only in what they are given.
  Hash kind;
};

// The graph for some instances of one kind. Uses that are equal in every instance share a
// parameter or a word, and an offset that is the same in all stays a constant.
struct Template {
  // `outputs` are items, counted from the first of a range. If it `moves_updates`, those that write
  // beyond the start of an axis get a word for that, since other programs may write elsewhere.
  Template(const Sequence& sequence, const std::vector<const Instance*>& instances,
           const std::vector<int32_t>& outputs, bool moves_updates);

  ir::Graph graph;
  // For each parameter and each word, the index of a use that gives it.
  std::vector<int32_t> parameters, words;
  // The items whose flags make up its last result.
  std::vector<int32_t> flags;
};

}  // namespace tpu::blocks
