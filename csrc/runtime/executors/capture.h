#pragma once

#include "runtime/executors/executor.h"

namespace tpu::runtime {

// While one lives, its thread builds a graph to be run later, and many times. Nothing that the
// thread records is pending, and nothing can be read.
class Capture final : public Executor {
 public:
  Capture();
  ~Capture() override;

  void require_values() const override;
  void keep(Device& /*device*/, ir::Value value) override { kept.push_back(std::move(value)); }
  ir::Values random_key(std::function<uint64_t()> next) override;
  bool admit_fallback(const std::string& op) override;
  ir::Value upload(Device& device, const void* source, ir::DType dtype,
                   const ir::Dims& shape) override;
  void download(const ir::Value& value, void* destination) override;
  std::unique_ptr<Prepared> prepare(const Request& request) override;
  ir::Value exchange(Device& device, collectives::Group& group, const std::vector<int>& members,
                     const ir::Collective& collective, const ir::Value& x) override;

  // The two scalars of a random op's key, and what gives their bits for each run.
  struct Key {
    ir::Value low, high;
    std::function<uint64_t()> next;
  };
  std::vector<Key> keys;
  std::vector<ir::Value> kept;
  // Names the line of the user's code, for the error about a read; optional.
  std::function<std::string()> place;

 private:
  [[noreturn]] void refuse() const;

  // It uploads the graph's constants.
  Executor& outer_;
  Executor* previous_;
};

}  // namespace tpu::runtime
