#pragma once

#include "programs/explain.h"
#include "programs/family.h"
#include "programs/program_cache.h"

namespace tpu::runtime {

struct Choice {
  ProgramPtr program;
  // Empty for an exact program.
  ir::Numbers symbol_values;
  // For a program with collectives.
  int launch_id = 0;
};

// Poisoned is for tests: see ir::close.
enum class PaddingMode : uint8_t { Off, On, Poisoned };

// Finds the program for a trace: an exact one, else a padded one that covers it, else a new one.
// A structure is compiled exactly at first, and padded when it returns with other numbers.
// Used under the launch lock.
class Chooser {
 public:
  static Chooser& get();

  // `flags` are for the compiler, besides the target's own.
  Choice choose(const ir::Trace& trace, const pjrt::Options& flags);

  void set_padding_mode(PaddingMode mode) { mode_ = mode; }
  void clear();

 private:
  Chooser();

  RecentMap<Hash, Family> families_;
  Explainer explainer_;
  PaddingMode mode_;
};

}  // namespace tpu::runtime
