#pragma once

#include "shapes/loop_family.h"
#include "support/locks.h"
#include "support/recent_map.h"

namespace tpu::programs {

// Tells which traces have loops whose turns follow a size; see shapes/loop_family.h.
class LoopFamilies {
 public:
  struct Member {
    shapes::Pattern pattern;
    Hash pattern_hash;
    int64_t size_count;
    // Equal for the members whose sizes mean the same. They share one ShapeHistory, whose paddings
    // have no pattern, and capacities for the sizes alone.
    Hash history;
  };
  using MemberPtr = std::shared_ptr<const Member>;

  // Null for other traces. This is quick for a structure that it has seen.
  MemberPtr find(const shapes::Trace& trace);
  void clear();

 private:
  static constexpr size_t kMostRemembered = 512;

  struct Family {
    Hash key;
    Mutex mutex;
    shapes::LoopFamily loops;
  };
  struct Structure {
    std::shared_ptr<Family> family;
    MemberPtr member;
  };

  std::shared_ptr<Family> family_of(const shapes::Trace& trace);

  Mutex mutex_;
  RecentMap<Hash, std::shared_ptr<Family>> families_{kMostRemembered};
  RecentMap<Hash, Structure> structures_{kMostRemembered};
};

}  // namespace tpu::programs
