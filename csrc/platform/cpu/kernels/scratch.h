#pragma once

#include <cstdint>

namespace tpu::cpu_kernels {

// Aligned memory for a kernel's intermediate values. Each thread keeps what it has used, since
// fresh pages would cost more than most kernels do. It holds whatever was there before.
class Scratch {
 public:
  explicit Scratch(int64_t floats);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  float* data() const { return data_; }

 private:
  float* data_;
};

}  // namespace tpu::cpu_kernels
