#include "pjrt/compile_options.h"

#include "pjrt/protobuf.h"
#include "support/error.h"

namespace tpu::pjrt {
namespace {

// XLA numbers the levels O0 to O3 as 9, 19, 29 and 39.
int64_t effort(const Option& option) {
  const auto* level = std::get_if<std::string>(&option.second);
  for (int64_t i = 0; level != nullptr && i <= 3; ++i) {
    if (*level == str('O', i)) return 10 * i + 9;
  }
  fail("the option ", option.first, R"( must be "O0", "O1", "O2" or "O3")");
}

std::string device_assignment(const std::vector<int64_t>& replicas) {
  constexpr int kReplicaCount = 1, kComputationCount = 2, kComputation = 3, kDeviceIds = 1;
  std::string ids;
  for (const int64_t id : replicas) ids += varint(id);
  return number_field(kReplicaCount, std::ssize(replicas)) + number_field(kComputationCount, 1) +
         bytes_field(kComputation, bytes_field(kDeviceIds, ids));
}

}  // namespace

std::string compile_options(const Options& flags, const std::vector<int64_t>& replicas) {
  constexpr int kBuildOptions = 3, kPortable = 4, kOverrides = 7;
  constexpr int kDeviceOrdinal = 1, kReplicas = 4, kPartitions = 5, kAssignment = 9;
  constexpr int kOptimizationLevel = 24, kMemoryFittingLevel = 25;

  std::string build = number_field(kDeviceOrdinal, -1) +
                      number_field(kReplicas, std::max<int64_t>(std::ssize(replicas), 1)) +
                      number_field(kPartitions, 1);
  if (!replicas.empty()) build += bytes_field(kAssignment, device_assignment(replicas));
  // Flags go in as overrides, because debug_options would replace all of XLA's defaults.
  std::string overrides;
  for (const Option& flag : flags) {
    if (flag.first == "xla_optimization_level") {
      build += number_field(kOptimizationLevel, effort(flag));
    } else if (flag.first == "xla_memory_fitting_level") {
      build += number_field(kMemoryFittingLevel, effort(flag));
    } else {
      overrides += option_field(kOverrides, flag);
    }
  }
  return bytes_field(kBuildOptions, build) + number_field(kPortable, replicas.empty() ? 1 : 0) +
         overrides;
}

}  // namespace tpu::pjrt
