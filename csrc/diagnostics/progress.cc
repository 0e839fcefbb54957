#include "diagnostics/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>

#include "support/text.h"

namespace tpu::diagnostics {
namespace {

// A line that wraps cannot be erased.
size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void show_until(const std::stop_token& stop, const std::string& activity) {
  constexpr int kQuietSeconds = 2;
  constexpr const char* kErase = "\r\033[K";
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleeper;
  int seconds = 0;
  while (!sleeper.wait_for(lock, stop, std::chrono::seconds(1),
                           [&] { return stop.stop_requested(); })) {
    if (++seconds < kQuietSeconds) continue;
    const std::string line = str("torch_tpu: ", seconds, " s ", activity);
    std::fputs((kErase + line.substr(0, terminal_width() - 1)).c_str(), stderr);
  }
  if (seconds >= kQuietSeconds) std::fputs(kErase, stderr);
}

}  // namespace

Progress::Progress(std::string activity) {
  if (isatty(STDERR_FILENO) != 0) reporter_ = std::jthread(show_until, std::move(activity));
}

}  // namespace tpu::diagnostics
