#include "platform/cpu/kernels/problems.h"

#include <cstdlib>
#include <string_view>

namespace tpu::cpu_kernels {

namespace portable {
extern const VectorKernels kTable;
}
namespace avx2 {
extern const VectorKernels kTable;
}
namespace avx512 {
extern const VectorKernels kTable;
}

const VectorKernels& vector_kernels() {
  static const VectorKernels* const table = [] {
#ifdef __x86_64__
    const char* setting = std::getenv("ATEN_CPU_CAPABILITY");
    const std::string_view most = setting == nullptr ? "" : setting;
    if (most == "default") return &portable::kTable;
    if (most != "avx2" && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      return &avx512::kTable;
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &avx2::kTable;
#endif
    return &portable::kTable;
  }();
  return *table;
}

}  // namespace tpu::cpu_kernels
