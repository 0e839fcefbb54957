#pragma once

#include <functional>

#include "ir/graph.h"
#include "pjrt/client.h"

namespace tpu::programs {

// A compiled graph.
struct Program {
  pjrt::Executable executable;
  // The shapes of buffers, padding included.
  std::vector<ir::Dims> parameter_shapes, result_shapes;
  // As ir::pair_donations gives it.
  std::vector<int64_t> donations;
  int64_t temporary_bytes = 0;
  // As TORCH_TPU_DUMP_DIR names it.
  Hash key;

  std::string serialize() const;
  // Throws if the bytes are no program for this client.
  static Program deserialize(const Hash& key, std::string_view bytes, const pjrt::Client& client);
};
using ProgramPtr = std::shared_ptr<const Program>;

// How to make a program. It is only called upon to compile or verify, so a hit builds nothing.
struct Recipe {
  Hash key;
  std::function<ir::Graph()> graph;
  std::vector<bool> donatable;
  pjrt::Options flags;
  // For a program with collectives, the rank of each replica; and the id of its device, if the
  // plugin connects them.
  std::vector<int64_t> ranks, devices;
};

}  // namespace tpu::programs
