#pragma once

#include "programs/program.h"
#include "runtime/executors/executor.h"

namespace tpu::runtime {

class Runtime;

// The executor that really runs programs.
class Runner : public Executor {
 public:
  explicit Runner(Runtime& runtime, bool is_dry = false)
      : Executor(true, is_dry), runtime_(runtime) {}

  void keep(Device& device, ir::Value value) override;
  ir::Values random_key(std::function<uint64_t()> next) override { return key_words(next()); }
  bool admit_fallback(const std::string& /*op*/) override { return true; }
  ir::Value upload(Device& device, const void* source, ir::DType dtype,
                   const ir::Dims& shape) override;
  void download(const ir::Value& value, void* destination) override;
  std::unique_ptr<Prepared> prepare(const Request& request) override;
  ir::Value exchange(Device& device, collectives::Group& group, const std::vector<int>& members,
                     const ir::Collective& collective, const ir::Value& x) override;

  // As pjrt::Executable::execute, but profiled.
  pjrt::Execution execute(const programs::Block& block, const Device& device,
                          std::span<PJRT_Buffer* const> arguments,
                          std::span<const int64_t> kept = {}, int launch_id = 0,
                          bool gives_turn = false) const;

 protected:
  Runtime& runtime_;
};

}  // namespace tpu::runtime
