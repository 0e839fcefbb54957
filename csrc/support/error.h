#pragma once

#include <cstdint>
#include <stdexcept>

#include "support/text.h"

namespace tpu {

// Chooses the Python exception that the user sees.
enum class ErrorKind : uint8_t { Runtime, Index, NotImplemented, OutOfMemory };

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Pieces&... pieces) {
  throw Error(ErrorKind::Runtime, str(pieces...));
}

}  // namespace tpu

// A macro, so that the message is only built on failure.
#define TPU_REQUIRE(condition, ...) ((condition) ? void() : ::tpu::fail(__VA_ARGS__))
