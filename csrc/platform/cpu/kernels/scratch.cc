#include "platform/cpu/kernels/scratch.h"

#include <array>
#include <cstddef>
#include <vector>

namespace tpu::cpu_kernels {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr std::size_t kMostKeptLines = (8 << 20) / 64;

struct alignas(64) Line {
  std::array<float, kLineFloats> floats;
};

// Scratch objects are locals, so their lifetimes nest.
thread_local std::vector<std::vector<Line>> blocks;
thread_local std::size_t in_use = 0;

}  // namespace

Scratch::Scratch(int64_t floats) {
  if (blocks.size() == in_use) blocks.emplace_back();
  std::vector<Line>& block = blocks[in_use];
  const std::size_t lines = floats / kLineFloats + 1;
  if (block.size() < lines) block = std::vector<Line>(lines);
  data_ = block[0].floats.data();
  ++in_use;
}

Scratch::~Scratch() {
  std::vector<Line>& block = blocks[--in_use];
  if (block.size() > kMostKeptLines) block = std::vector<Line>();
}

}  // namespace tpu::cpu_kernels
