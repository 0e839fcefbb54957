// What torch.tpu.TPUGraph and torch.accelerator.Graph are made of.
#pragma once

#include <c10/core/Allocator.h>

#include "support/locks.h"

namespace tpu::device {

class Tape;

class Graph {
 public:
  Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  // Memory is not pooled, so `pool` is only given back. Zeros ask for a new one.
  void begin(c10::MempoolId_t pool);
  void end();
  // Compiles, which the first replay would do otherwise.
  void instantiate() const;
  void replay();
  // Also gives up a capture that is under way on this thread.
  void reset();
  c10::MempoolId_t pool() const;
  // Writes the graph as text.
  void dump(const std::string& path) const;

  static c10::MempoolId_t new_pool();

 private:
  struct Captured;

  std::shared_ptr<Captured> captured(const char* action) const;

  mutable Mutex mutex_;
  const Tape* tape_ = nullptr;
  std::shared_ptr<Captured> captured_;
  c10::MempoolId_t pool_;
};

// With versions of PyTorch that have torch.accelerator.Graph.
void register_graphs();

}  // namespace tpu::device
