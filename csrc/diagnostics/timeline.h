#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "diagnostics/reports.h"
#include "pjrt/profiler.h"

namespace tpu::diagnostics {

enum class Track : uint8_t { Recording, Compiles, Executions, Transfers };

struct Span {
  Track track;
  std::string name;
  int device;
  int64_t start, end;  // Nanoseconds since 1970.
  int64_t bytes = 0;
};

// What is asked of the plugin's own profiler.
struct PluginProfile {
  // If empty, it is TORCH_TPU_PROFILE_DIR. Without that too, the profiler does not run.
  std::string directory;
  // Tells the files of a job's processes apart.
  std::string worker;
  std::string options = pjrt::Profiler::options();
};

// What the runtime spends time on, kept while a profiler is listening.
class Timeline {
 public:
  explicit Timeline(Reports& reports) : reports_(reports) {}

  // These also run the own profiler of the `plugin`.
  void start(const std::function<const pjrt::Plugin&()>& plugin, PluginProfile profile);
  std::vector<Span> stop();

  bool is_on() const { return on_.load(std::memory_order_relaxed); }
  static int64_t now();
  void add(Span span);

  // Adds a span for its own lifetime.
  class Scope {
   public:
    Scope(Timeline& timeline, Track track, const char* name, int device = 0, int64_t bytes = 0)
        : timeline_(timeline),
          track_(track),
          name_(name),
          device_(device),
          bytes_(bytes),
          start_(timeline.is_on() ? now() : 0) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (start_ != 0) timeline_.add({track_, name_, device_, start_, now(), bytes_});
    }

   private:
    Timeline& timeline_;
    Track track_;
    const char* name_;
    int device_;
    int64_t bytes_, start_;
  };

 private:
  void save_plugin_profile();
  void warn_if_it_fails(const std::function<void()>& step);

  Reports& reports_;
  std::atomic<bool> on_{false};
  // PyTorch runs one profiler at a time, so this needs no lock.
  std::unique_ptr<pjrt::Profiler> profiler_;
  PluginProfile profile_;
  Mutex mutex_;
  std::vector<Span> spans_;
};

}  // namespace tpu::diagnostics
