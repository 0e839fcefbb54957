#pragma once

#include <ATen/core/Generator.h>

namespace tpu::device {

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);

// Advances `generator`, or the device's default one, and gives the key for one random op.
uint64_t next_random_key(const std::optional<at::Generator>& generator, c10::DeviceIndex device);

}  // namespace tpu::device
