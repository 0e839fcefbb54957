#pragma once

#include "ir/graph.h"
#include "pjrt/client.h"

namespace tpu::programs {

// What XLA compiles and launches as one.
struct Block {
  pjrt::Executable executable;
  // The types of its buffers, padding included.
  std::vector<ir::Type> parameters, results;
  // As ir::pair_donations gives it.
  std::vector<int64_t> donations;
  int64_t temporary_bytes = 0;
  bool has_collectives = false;
  // As TORCH_TPU_DUMP_DIR names it.
  Hash key;

  std::string serialize() const;
  // Throws if the bytes are no block for this client.
  static Block deserialize(const Hash& key, std::string_view bytes, const pjrt::Client& client);
};
using BlockPtr = std::shared_ptr<const Block>;

// All that a block is compiled from.
struct BlockSource {
  Hash key;
  ir::Graph graph;
  std::vector<bool> donatable;
  // For the compiler, besides the platform's own.
  pjrt::Options flags;
  // With collectives, the rank of each replica; and the id of its device, if the plugin connects
  // them.
  std::vector<int64_t> ranks, devices;
};

}  // namespace tpu::programs
