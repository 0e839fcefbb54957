#include "runtime/executors/capture.h"

namespace tpu::runtime {

void Capture::refuse() const {
  if (!place) fail("a tensor's values are needed on the host, which one program cannot give");
  fail(place(),
       " reads from the device or waits for it, which is not possible while a graph is being "
       "captured");
}

Capture::Capture()
    : Executor(false, current().is_dry), outer_(current()), previous_(install(this)) {}
Capture::~Capture() { install(previous_); }

ir::Values Capture::random_key(std::function<uint64_t()> next) {
  ir::Values words = key_words(0);
  keys.push_back({words[0], words[1], std::move(next)});
  return words;
}

ir::Value Capture::upload(Device& device, const void* source, ir::DType dtype,
                          const ir::Dims& shape) {
  return outer_.upload(device, source, dtype, shape);
}

void Capture::require_values() const { refuse(); }
bool Capture::admit_fallback(const std::string& /*op*/) { refuse(); }
void Capture::download(const ir::Value& /*value*/, void* /*destination*/) { refuse(); }
std::unique_ptr<Prepared> Capture::prepare(const Request& /*request*/) { refuse(); }

ir::Value Capture::exchange(Device& /*device*/, collectives::Group& /*group*/,
                            const std::vector<int>& /*members*/,
                            const ir::Collective& /*collective*/, const ir::Value& /*x*/) {
  refuse();
}

}  // namespace tpu::runtime
