// The slices that libtpu can compile for without having them.
#pragma once

#include "pjrt/client.h"

namespace tpu::platform {

struct Slice {
  std::string_view name;
  std::string_view topology;
  int64_t devices = 4;
  bool megacore = false;

  static std::span<const Slice> all();
  // By its name or its topology. Throws if it is unknown.
  static const Slice& find(const std::string& name);
  // Loads libtpu from its path.
  pjrt::Topology describe(const std::string& libtpu) const;
};

}  // namespace tpu::platform
