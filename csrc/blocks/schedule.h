#pragma once

#include <cstdint>
#include <vector>

namespace tpu::blocks {

// The launches that compute a graph, in order.
//
// Buffers are known by their *registers*. The first are the graph's inputs, the next its outputs,
// and the others pass values from one launch to a later one.
struct Schedule {
  struct Argument {
    int32_t source;
    // No later launch needs the buffer, and it is no output.
    bool is_last_use;
    // Moreover it is no other argument of this launch, so the block may overwrite it.
    bool may_donate;
  };
  struct Step {
    int32_t block;
    std::vector<Argument> arguments;
    // Unless there are none, the block's last parameter is a vector of these words. They count
    // through the `constants`, and then through the words of the graph's own last parameter.
    std::vector<int32_t> words;
    // The register for each result, or -1 if nothing needs it from this launch.
    std::vector<int32_t> results;
    // Unless there are none, the block's last result has the flags of these checks.
    std::vector<int32_t> checks;
  };

  std::vector<Step> steps;
  // Offsets that differ between the launches of a block.
  std::vector<uint32_t> constants;
  int32_t register_count = 0;
  // Launching blocks is slower than one program. If that matters, and the graph is not too large,
  // this is the count of runs after which it should be compiled whole too. Otherwise it is 0.
  int64_t runs_to_earn_whole = 0;
};

}  // namespace tpu::blocks
