#pragma once

#include <memory>

#include "pjrt/plugin.h"

namespace tpu::pjrt {

// A session of a plugin's own profiler, which sees inside programs.
class Profiler {
 public:
  // A serialised ProfileOptions. The levels say how much is traced.
  static std::string options(int host_level = 2, int device_level = 1, int python_level = 0,
                             const Options& advanced = {});
  // Null if the plugin has none.
  static std::unique_ptr<Profiler> start(const Plugin& plugin, const std::string& options);

  struct Api;
  Profiler(const Api& api, const std::string& options);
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
