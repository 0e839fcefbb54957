// Two wire types are all that our messages need, which spares us building protobuf.
#pragma once

#include <string>

#include "pjrt/plugin.h"

namespace tpu::pjrt {

inline std::string varint(uint64_t value) {
  std::string out;
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  return out + static_cast<char>(value);
}

inline std::string number_field(uint64_t field, int64_t value) {
  return varint(field << 3) + varint(value);
}

inline std::string bytes_field(uint64_t field, const std::string& value) {
  return varint(field << 3 | 2) + varint(value.size()) + value;
}

// An entry of a map of options. The compiler's and the profiler's have the same form.
inline std::string option_field(uint64_t field, const Option& option) {
  constexpr int kKey = 1, kValue = 2, kString = 1, kBool = 2, kInt = 3;
  const auto* flag = std::get_if<bool>(&option.second);
  const auto* number = std::get_if<int64_t>(&option.second);
  const std::string value = flag != nullptr ? number_field(kBool, *flag ? 1 : 0)
                            : number != nullptr
                                ? number_field(kInt, *number)
                                : bytes_field(kString, std::get<std::string>(option.second));
  return bytes_field(field, bytes_field(kKey, option.first) + bytes_field(kValue, value));
}

}  // namespace tpu::pjrt
