// Checks each program for an accelerator, besides the platform that runs it.
#pragma once

#include <unordered_set>

#include "ir/graph.h"
#include "support/locks.h"

namespace tpu::platform {

class Platforms;

class Verifier {
 public:
  explicit Verifier(Platforms& platforms) : platforms_(platforms) {}

  // With TORCH_TPU_VERIFY, or while the TPU's texts are kept.
  bool is_on() const;
  // Throws, saying what to do, if the setting names an unknown target or one with no compiler.
  void require_compiler() const;
  // Throws if the program is refused. The replica of each of `ranks` gets that device.
  void verify(const ir::Graph& graph, const std::vector<int64_t>& donations,
              const std::vector<int64_t>& ranks);
  // True the first time that it is asked about `key`. For programs that no cache holds.
  bool is_new(const Hash& key);
  // The scratch memory of the hungriest program that was compiled since the last call.
  int64_t take_most_temporary_bytes() { return most_temporary_bytes_.exchange(0); }

  // These need no libtpu. The tests have jaxlib read the texts.
  void keep_tpu_texts(bool is_on) { keeps_texts_ = is_on; }
  std::vector<std::string> take_tpu_texts();

 private:
  void keep_text(const ir::Graph& graph, const std::vector<int64_t>& donations);

  Platforms& platforms_;
  std::atomic<bool> keeps_texts_{false};
  std::atomic<int64_t> most_temporary_bytes_{0};
  Mutex mutex_;
  std::unordered_set<Hash> seen_;
  std::vector<std::string> texts_;
};

}  // namespace tpu::platform
