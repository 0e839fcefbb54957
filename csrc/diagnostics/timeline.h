// What the runtime spends time on, kept while a profiler is listening.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tpu::runtime::timeline {

enum class Track : uint8_t { Recording, Compiles, Executions, Transfers };

struct Span {
  Track track;
  std::string name;
  int device;
  int64_t start, end;  // Nanoseconds since 1970.
  int64_t bytes = 0;
};

// These also run the plugin's own profiler, if TORCH_TPU_PROFILE_DIR is set.
void start();
std::vector<Span> stop();

bool is_on();
int64_t now();
void add(Span span);

// Adds a span for its own lifetime.
class Scope {
 public:
  Scope(Track track, const char* name, int device = 0, int64_t bytes = 0)
      : track_(track), name_(name), device_(device), bytes_(bytes), start_(is_on() ? now() : 0) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    if (start_ != 0) add({track_, name_, device_, start_, now(), bytes_});
  }

 private:
  Track track_;
  const char* name_;
  int device_;
  int64_t bytes_, start_;
};

}  // namespace tpu::runtime::timeline
