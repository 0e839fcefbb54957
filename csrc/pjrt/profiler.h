#pragma once

#include <memory>

#include "pjrt/plugin.h"

namespace tpu::pjrt {

// A session of a plugin's own profiler, which sees inside programs.
class Profiler {
 public:
  // Null if the plugin has none.
  static std::unique_ptr<Profiler> start(const Plugin& plugin);

  struct Api;
  explicit Profiler(const Api& api);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  // Stops, and gives the serialised XSpace that XProf reads.
  std::string finish();

 private:
  const Api& api_;
  void* session_;
};

}  // namespace tpu::pjrt
