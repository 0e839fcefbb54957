// Splits a graph into blocks, so that what repeats in it is compiled once.
#pragma once

#include <optional>

#include "blocks/schedule.h"
#include "ir/graph.h"

namespace tpu::blocks {

// How shapes::close has laid out a graph: its last parameter holds this many words, unless there
// are none, and its last result the flags of this many checks.
struct Signature {
  int64_t words = 0, checks = 0;
};

struct Split {
  struct Block {
    ir::Graph graph;
    std::vector<bool> donatable;
  };

  std::vector<Block> blocks;
  Schedule schedule;
};

enum class Splitting : uint8_t {
  None,
  // Into whatever is the least to compile.
  ByRepeats,
  // The same, for a program that will run very often: a block has several turns of what is small.
  FewLaunches,
  // Into blocks that serve for any count of turns of its loops.
  ByTurns,
  // Each result is computed from the parameter in its place alone, and by a block of its own.
  ByResults
};

// Gives nothing if the graph is better compiled whole. `donatable` is for its inputs. The result
// depends on the graph alone, and on the order in which its nodes were made.
std::optional<Split> split(const ir::Graph& graph, Signature signature,
                           const std::vector<bool>& donatable,
                           Splitting splitting = Splitting::ByRepeats);

// One launch of a graph with these counts of parameters and results.
Schedule whole_schedule(int64_t parameters, int64_t results, Signature signature);

}  // namespace tpu::blocks
