#pragma once

#include <string>
#include <thread>

namespace tpu::diagnostics {

// If it lives for long and standard error is a terminal, says there what is taking the time.
class Progress {
 public:
  explicit Progress(std::string activity);

 private:
  std::jthread reporter_;
};

}  // namespace tpu::diagnostics
