#include "diagnostics/timeline.h"

#include <unistd.h>

#include <chrono>
#include <fstream>
#include <map>

#include "diagnostics/metrics.h"
#include "host/settings.h"
#include "pjrt/profiler.h"
#include "runtime/backend.h"
#include "support/error.h"

namespace tpu::runtime::timeline {
namespace {

std::atomic<bool> on{false};

struct State {
  std::mutex mutex;
  std::vector<Span> spans;
  std::unique_ptr<pjrt::Profiler> profiler;
};

State& state() {
  static auto& only = *new State;
  return only;
}

void start_plugin_profiler() {
  if (!settings::profile_directory()) return;
  state().profiler = pjrt::Profiler::start(Backend::get().client().plugin());
  TPU_REQUIRE(state().profiler != nullptr, "the ", platform_name(), " plugin has no profiler");
}

// In the layout where XProf looks.
void save_plugin_profile() {
  const std::unique_ptr<pjrt::Profiler> profiler = std::move(state().profiler);
  const auto root = settings::profile_directory();
  if (!profiler || !root) return;
  const auto directory = *root / "plugins" / "profile" / str(now() / 1'000'000);
  std::filesystem::create_directories(directory);
  const auto file = directory / str(getpid(), ".xplane.pb");
  TPU_REQUIRE(std::ofstream(file, std::ios::binary) << profiler->finish() << std::flush,
              "cannot write ", file.string());
}

void warn_if_it_fails(void (*step)()) {
  try {
    step();
  } catch (const std::exception& error) {
    report(Report::Kind::Warning, str("nothing is saved to TORCH_TPU_PROFILE_DIR: ", error.what()));
  }
}

}  // namespace

void start() {
  warn_if_it_fails(start_plugin_profiler);
  on = true;
}

std::vector<Span> stop() {
  on = false;
  warn_if_it_fails(save_plugin_profile);
  const std::scoped_lock lock(state().mutex);
  std::vector<Span> spans = std::exchange(state().spans, {});
  // A device takes its programs in turn, so each really starts when the one before has ended.
  std::ranges::stable_sort(spans, {}, &Span::start);
  std::map<int, int64_t> busy_until;
  for (Span& span : spans) {
    if (span.track != Track::Executions) continue;
    span.start = std::max(span.start, busy_until[span.device]);
    busy_until[span.device] = span.end = std::max(span.end, span.start);
  }
  return spans;
}

bool is_on() { return on.load(std::memory_order_relaxed); }

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void add(Span span) {
  const std::scoped_lock lock(state().mutex);
  if (is_on()) state().spans.push_back(std::move(span));
}

}  // namespace tpu::runtime::timeline
