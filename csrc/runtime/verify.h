#pragma once

#include "ir/graph.h"
#include "pjrt/client.h"

namespace tpu::runtime {

// Compiles programs with the real TPU compiler, for a chip that need not be present.
class Verifier {
 public:
  // Null unless TORCH_TPU_VERIFY is set. Loads libtpu when it first is. Needs the launch lock.
  static const Verifier* get();
  // Throws if `chip` is unknown or libtpu is not installed.
  static void validate(const std::string& chip);

  // Throws if the compiler refuses the program.
  void verify(const ir::Graph& graph, const std::vector<int64_t>& donations) const;

 private:
  explicit Verifier(std::string chip);

  std::string chip_;
  pjrt::Topology topology_;
};

}  // namespace tpu::runtime
