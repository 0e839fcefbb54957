#pragma once

#include <ATen/core/Generator.h>

#include "ir/node.h"

namespace tpu::device {

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);

// Advances `generator`, or the device's default one, and gives the key for one random op.
uint64_t next_random_key(const std::optional<at::Generator>& generator, c10::DeviceIndex device);
// The same as two scalars, low word first. A captured graph draws them anew on each run.
ir::Values random_key(const std::optional<at::Generator>& generator, c10::DeviceIndex device);

}  // namespace tpu::device
