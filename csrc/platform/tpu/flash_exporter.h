#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/attributes.h"

namespace tpu::runtime {

// A target::FlashExporter. JAX runs in a process of its own: this is called under the launch lock,
// where Python's may not be taken. What it exports is kept in the disk cache.
std::shared_ptr<const ir::Foreign> export_flash_kernel(const std::vector<std::string>& arguments);

}  // namespace tpu::runtime
