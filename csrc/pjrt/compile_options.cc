#include "pjrt/compile_options.h"

namespace tpu::pjrt {
namespace {

// Two wire types are all that this message needs, which spares us building protobuf.
std::string varint(uint64_t value) {
  std::string out;
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  return out + static_cast<char>(value);
}

std::string number_field(uint64_t field, int64_t value) {
  return varint(field << 3) + varint(value);
}

std::string bytes_field(uint64_t field, const std::string& value) {
  return varint(field << 3 | 2) + varint(value.size()) + value;
}

std::string option_override(const Option::second_type& value) {
  constexpr int kString = 1, kBool = 2, kInt = 3;
  if (const auto* flag = std::get_if<bool>(&value)) return number_field(kBool, *flag ? 1 : 0);
  if (const auto* number = std::get_if<int64_t>(&value)) return number_field(kInt, *number);
  return bytes_field(kString, std::get<std::string>(value));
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
  constexpr int kMapKey = 1, kMapValue = 2;

  std::string build = number_field(kDeviceOrdinal, -1) +
                      number_field(kReplicas, std::max<int64_t>(std::ssize(replicas), 1)) +
                      number_field(kPartitions, 1);
  if (!replicas.empty()) build += bytes_field(kAssignment, device_assignment(replicas));
  std::string out =
      bytes_field(kBuildOptions, build) + number_field(kPortable, replicas.empty() ? 1 : 0);
  // Flags go in as overrides, because debug_options would replace all of XLA's defaults.
  for (const auto& [name, value] : flags) {
    out += bytes_field(kOverrides,
                       bytes_field(kMapKey, name) + bytes_field(kMapValue, option_override(value)));
  }
  return out;
}

}  // namespace tpu::pjrt
