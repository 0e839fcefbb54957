#include "diagnostics/timeline.h"

#include <unistd.h>

#include <chrono>
#include <fstream>
#include <map>

#include "host/settings.h"
#include "support/error.h"

namespace tpu::diagnostics {

// In the layout where XProf looks.
void Timeline::save_plugin_profile() {
  const std::unique_ptr<pjrt::Profiler> profiler = std::move(profiler_);
  if (!profiler) return;
  const auto directory = std::filesystem::path(profile_.directory) / "plugins" / "profile" /
                         settings::profile_name().value_or(str(now() / 1'000'000));
  std::filesystem::create_directories(directory);
  const auto file =
      directory / str(profile_.worker, profile_.worker.empty() ? "" : ".", getpid(), ".xplane.pb");
  TPU_REQUIRE(std::ofstream(file, std::ios::binary) << profiler->finish() << std::flush,
              "cannot write ", file.string());
}

void Timeline::warn_if_it_fails(const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception& error) {
    reports_.warn(str("the plugin's own trace is not saved: ", error.what()));
  }
}

void Timeline::start(const std::function<const pjrt::Plugin&()>& plugin, PluginProfile profile) {
  profile_ = std::move(profile);
  warn_if_it_fails([&] {
    if (profile_.directory.empty()) profile_.directory = settings::profile_directory().value_or("");
    if (profile_.directory.empty()) return;
    profiler_ = pjrt::Profiler::start(plugin(), profile_.options);
    TPU_REQUIRE(profiler_ != nullptr, "the plugin ", plugin().path(), " has no profiler");
  });
  on_ = true;
}

std::vector<Span> Timeline::stop() {
  on_ = false;
  warn_if_it_fails([this] { save_plugin_profile(); });
  const std::scoped_lock lock(mutex_);
  std::vector<Span> spans = std::exchange(spans_, {});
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

int64_t Timeline::now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void Timeline::add(Span span) {
  const std::scoped_lock lock(mutex_);
  if (is_on()) spans_.push_back(std::move(span));
}

}  // namespace tpu::diagnostics
