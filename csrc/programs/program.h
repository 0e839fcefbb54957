#pragma once

#include <atomic>
#include <functional>

#include "blocks/split.h"
#include "programs/block.h"

namespace tpu::programs {

using blocks::Splitting;

// What a cut runs: one block, or a schedule that launches several, most of them many times.
struct Program {
  Program(std::vector<BlockPtr> blocks, blocks::Schedule schedule, std::vector<ir::Type> inputs,
          std::vector<ir::Type> outputs);

  std::vector<BlockPtr> blocks;
  blocks::Schedule schedule;
  // The types of its buffers, padding included.
  std::vector<ir::Type> inputs, outputs;
  // The most memory that it takes beyond its inputs, and how much of that it gives back.
  int64_t peak_bytes = 0, temporary_bytes = 0;
  // For each check, its place among the flags of all the launches.
  std::vector<int32_t> flag_places;
  // Whether it was counted as compiled or loaded, and is yet to run.
  mutable std::atomic<bool> is_new{false};
  // Whether all of its blocks have once been launched.
  mutable std::atomic<bool> was_launched{false};
  // Counted only while it may earn a whole program.
  mutable std::atomic<int64_t> runs{0};
};
using ProgramPtr = std::shared_ptr<const Program>;

// How to make a program. Its graph is only built to be compiled or verified, or to be split.
struct Recipe {
  Hash key;
  std::function<ir::Graph()> graph;
  blocks::Signature signature;
  std::vector<bool> donatable;
  // As in a BlockSource.
  pjrt::Options flags;
  std::vector<int64_t> ranks, devices;
  Splitting splitting = Splitting::ByRepeats;
  // Whether the metrics take it for a program, or only count its blocks.
  bool is_counted = true;
};

}  // namespace tpu::programs
