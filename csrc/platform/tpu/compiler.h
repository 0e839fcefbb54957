#pragma once

#include <unordered_set>

#include "pjrt/client.h"
#include "platform/tpu/tpu.h"

namespace tpu::platform {

// Compiles programs with the real TPU compiler, for a slice that need not be present.
class TpuCompiler {
 public:
  // Loads libtpu from its path. Throws if `slice` is unknown.
  TpuCompiler(std::string slice, const std::string& libtpu, const Tpu& platform,
              diagnostics::Diagnostics& diagnostics);

  // The name, topology and count of devices of each slice that is known.
  static std::vector<std::tuple<std::string, std::string, int64_t>> slices();
  static void require_known(const std::string& slice);

  const std::string& slice() const { return slice_; }
  // Throws if the compiler refuses the program. The replica of each of `ranks` gets that device.
  void verify(const ir::Graph& graph, const std::vector<int64_t>& donations,
              const std::vector<int64_t>& ranks);
  // True the first time that it is asked about `key`. For programs that no cache holds.
  bool is_new(const Hash& key) {
    const std::scoped_lock lock(mutex_);
    return seen_.insert(key).second;
  }
  // The scratch memory of the hungriest program that was verified since the last call.
  int64_t take_most_temporary_bytes() { return most_temporary_bytes_.exchange(0); }

  pjrt::Statistics compile(const ir::Graph& graph, const std::vector<int64_t>& donations,
                           const std::vector<int64_t>& ranks,
                           const pjrt::Options& extra_flags) const;
  pjrt::Statistics compile(std::string stablehlo, const std::vector<int64_t>& ranks = {},
                           const pjrt::Options& extra_flags = {}) const;

 private:
  std::string slice_;
  pjrt::Topology topology_;
  const Tpu& platform_;
  diagnostics::Diagnostics& diagnostics_;
  std::atomic<int64_t> most_temporary_bytes_{0};
  Mutex mutex_;
  std::unordered_set<Hash> seen_;
};

}  // namespace tpu::platform
