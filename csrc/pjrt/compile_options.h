#pragma once

#include <string>

#include "pjrt/plugin.h"

namespace tpu::pjrt {

// A serialised CompileOptionsProto for a program that runs on any one device, with `flags`
// overriding XLA's defaults.
std::string compile_options(const Options& flags);

}  // namespace tpu::pjrt
