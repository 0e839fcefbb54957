#pragma once

#include "ir/graph.h"
#include "pjrt/client.h"

namespace tpu::runtime {

// Compiles programs with the real TPU compiler, for a chip that need not be present.
class TpuCompiler {
 public:
  // Null unless TORCH_TPU_VERIFY is set. Loads libtpu when it first is. Needs the launch lock.
  static const TpuCompiler* get();
  // Needs the launch lock.
  static const TpuCompiler& of(const std::string& chip);
  // The name, topology and count of devices of each that is known.
  static std::vector<std::tuple<std::string, std::string, int64_t>> slices();
  // Throws if `chip` is unknown or libtpu is not installed.
  static void validate(const std::string& chip);

  // The scratch memory of the hungriest program since the last call. Needs the launch lock.
  static int64_t take_most_temporary_bytes();

  // The text that the TPU compiler is given. Needs no libtpu.
  static std::string stablehlo(const ir::Graph& graph, const std::vector<int64_t>& donations);

  const std::string& chip() const { return chip_; }
  // Throws if the compiler refuses the program. The replica of each of `ranks` gets that device.
  void verify(const ir::Graph& graph, const std::vector<int64_t>& donations,
              const std::vector<int64_t>& ranks) const;
  // These need no lock.
  pjrt::Statistics compile(const ir::Graph& graph, const std::vector<int64_t>& donations,
                           const std::vector<int64_t>& ranks,
                           const pjrt::Options& extra_flags) const;
  pjrt::Statistics compile(std::string stablehlo, const std::vector<int64_t>& ranks = {},
                           const pjrt::Options& extra_flags = {}) const;

 private:
  explicit TpuCompiler(std::string chip);

  std::string chip_;
  pjrt::Topology topology_;
};

}  // namespace tpu::runtime
