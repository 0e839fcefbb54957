// Attention as a Pallas kernel, which src/torch_tpu/_pallas/flash.py exports.
#pragma once

#include <optional>
#include <string>

#include "ir/build/builder.h"

namespace tpu::target {

// Gives a foreign function for the arguments of flash.py, or nothing without JAX.
using FlashExporter =
    std::shared_ptr<const ir::Foreign> (*)(const std::vector<std::string>& arguments);
void set_flash_exporter(FlashExporter exporter);

// Interpreted is for tests: the kernel then serves every platform.
enum class FlashMode : uint8_t { Off, On, Interpreted };
void set_flash_mode(FlashMode mode);

// As tiled_attention. Gives nothing where the kernel does not apply.
ir::Values flash_attention(const ir::Attention& in, bool for_tpu);

}  // namespace tpu::target
