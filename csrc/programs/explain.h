#pragma once

#include <deque>
#include <string>

#include "shapes/trace.h"
#include "support/locks.h"

namespace tpu::programs {

// Remembers the latest programs, to say how a new one differs from the nearest of them.
class Explainer {
 public:
  void remember(const shapes::Trace& trace);
  std::string explain(const shapes::Trace& trace);
  void clear();

 private:
  struct Step {
    uint64_t structure;
    ir::Op op;
    ir::DType dtype;
    int32_t rank;
    const char* origin;
  };
  struct Outline {
    Hash structure;
    std::vector<Step> steps;
    ir::Numbers numbers;
  };

  static Outline outline(const shapes::Trace& trace);
  static std::string describe(const Step& step);

  Mutex mutex_;
  std::deque<Outline> outlines_;
};

}  // namespace tpu::programs
