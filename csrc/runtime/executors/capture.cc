#include "runtime/executors/capture.h"

#include "support/error.h"

namespace tpu::runtime {
namespace {

thread_local Capture* active = nullptr;

}  // namespace

Capture::Capture() : previous_(std::exchange(active, this)) {}
Capture::~Capture() { active = previous_; }

Capture* Capture::current() { return active; }

void Capture::forbid_read() {
  TPU_REQUIRE(active == nullptr,
              "a tensor's values are needed on the host, which one program cannot give");
}

}  // namespace tpu::runtime
