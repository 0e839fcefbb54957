#pragma once

#include <deque>

#include "ir/buckets.h"
#include "runtime/explain.h"
#include "runtime/program_cache.h"

namespace tpu::runtime {

struct Choice {
  ProgramPtr program;
  // Empty for an exact program.
  ir::Numbers symbol_values;
};

// Poisoned is for tests: see ir::close.
enum class PaddingMode : uint8_t { Off, On, Poisoned };

// Finds the program for a trace: an exact one, else a padded one that covers it, else a new one.
// A structure is compiled exactly at first, and padded when it returns with other numbers.
// Used under the launch lock.
class Chooser {
 public:
  static Chooser& get();

  Choice choose(const ir::Trace& trace);

  void set_padding_mode(PaddingMode mode) { mode_ = mode; }
  void clear();

 private:
  struct Padded {
    ir::Padding padding;
    Hash key;
  };
  // All that is known about one structure.
  struct Family {
    bool seen = false;
    ir::Pattern pattern;
    ir::Numbers latest;
    std::vector<Padded> padded;
    std::deque<Hash> recent_misses;
    int exact_programs_earned = 0;

    bool earns_exact_program(const Hash& key);
    void add(const Padded& program);
    void widen_pattern(const ir::Pattern& other);
  };

  Chooser();

  Choice choose(const ir::Trace& trace, Family& family, const ir::Numbers& previous);
  Choice find_padded(const ir::Trace& trace, const Family& family, bool on_disk);
  Choice compile_padded(const ir::Trace& trace, Family& family, const ir::Numbers& previous);
  Recipe recipe(const ir::Trace& trace, const Hash& key, const ir::Padding* padding) const;

  Padded keyed(const ir::Trace& trace, ir::Padding padding) const;
  void load_paddings(const ir::Trace& trace, Family& family) const;
  static void save_paddings(const ir::Trace& trace, const Family& family);

  RecentMap<Hash, Family> families_;
  Explainer explainer_;
  PaddingMode mode_;
};

}  // namespace tpu::runtime
