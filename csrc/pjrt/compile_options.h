#pragma once

#include <string>

#include "pjrt/plugin.h"

namespace tpu::pjrt {

// A serialised CompileOptionsProto, with `flags` overriding XLA's defaults. `replicas` gives the id
// of each replica's device. Without them, the program runs on any one device.
std::string compile_options(const Options& flags, const std::vector<int64_t>& replicas = {});

}  // namespace tpu::pjrt
