#pragma once

#include "programs/cache.h"
#include "programs/explain.h"
#include "programs/loop_families.h"
#include "programs/shape_history.h"

namespace tpu::programs {

struct Selection {
  ProgramPtr program;
  // Empty for an exact program.
  ir::Numbers symbol_values;
  // For a program with collectives.
  int launch_id = 0;
  // For each input and output, the bits of its axes that are fitted; or empty.
  std::vector<uint32_t> fitted_inputs, fitted_outputs;
};

// Poisoned is for tests: see shapes::close.
enum class PaddingMode : uint8_t { Off, On, Poisoned };

// Finds the program for a trace: an exact one, else a padded one that covers it, else a new one.
// A structure is compiled exactly at first, and padded when it returns with other numbers.
class ProgramSelector {
 public:
  explicit ProgramSelector(ProgramCache& cache);

  // How the buffers are padded now.
  struct Inputs {
    std::vector<shapes::Given> fitted;
    // Whether an exact program would have to copy some.
    bool are_padded = false;
  };
  struct Query {
    const shapes::Trace& trace;
    const std::vector<bool>& donatable;
    // For the compiler, besides the platform's own.
    const pjrt::Options& flags;
    // Such a trace never changes, so it is compiled exactly, and for few launches.
    bool is_replay;
    // Only asked where sizes have changed.
    std::function<Inputs()> inputs;
  };
  Selection select(const Query& query);

  PaddingMode padding_mode() const { return mode_; }
  void set_padding_mode(PaddingMode mode) { mode_ = mode; }
  void clear();

 private:
  class Search;

  std::shared_ptr<ShapeHistory> history_of(const Hash& structure);

  ProgramCache& cache_;
  Explainer explainer_;
  LoopFamilies families_;
  std::atomic<PaddingMode> mode_;
  Mutex mutex_;
  RecentMap<Hash, std::shared_ptr<ShapeHistory>> histories_;
};

}  // namespace tpu::programs
