#pragma once

#include "programs/cache.h"
#include "programs/explain.h"
#include "programs/shape_history.h"

namespace tpu::programs {

struct Selection {
  ProgramPtr program;
  // Empty for an exact program.
  ir::Numbers symbol_values;
  // For a program with collectives.
  int launch_id = 0;
};

// Poisoned is for tests: see shapes::close.
enum class PaddingMode : uint8_t { Off, On, Poisoned };

// Finds the program for a trace: an exact one, else a padded one that covers it, else a new one.
// A structure is compiled exactly at first, and padded when it returns with other numbers.
class ProgramSelector {
 public:
  explicit ProgramSelector(ProgramCache& cache);

  // `flags` are for the compiler, besides the platform's own.
  Selection select(const shapes::Trace& trace, const std::vector<bool>& donatable,
                   const pjrt::Options& flags);

  void set_padding_mode(PaddingMode mode) { mode_ = mode; }
  void clear();

 private:
  std::shared_ptr<ShapeHistory> history_of(const Hash& structure);

  ProgramCache& cache_;
  Explainer explainer_;
  std::atomic<PaddingMode> mode_;
  Mutex mutex_;
  RecentMap<Hash, std::shared_ptr<ShapeHistory>> histories_;
};

}  // namespace tpu::programs
