#pragma once

#include <functional>
#include <vector>

#include "ir/node.h"

namespace tpu::runtime {

// While one lives, its thread builds a graph to be run later, and many times. Nothing that the
// thread records is pending, and nothing can be read.
class Capture {
 public:
  Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  // Null if this thread is not capturing.
  static Capture* current();
  // Throws if it is.
  static void forbid_read();

  // The two scalars of a random op's key, and what gives their bits for each run.
  struct Key {
    ir::Value low, high;
    std::function<uint64_t()> next;
  };
  std::vector<Key> keys;
  // Values that must be computed though nothing uses them.
  std::vector<ir::Value> assertions;

 private:
  Capture* previous_;
};

}  // namespace tpu::runtime
