// Moves values between the host and the devices. Host data is row-major.
#pragma once

#include "runtime/buffer.h"

namespace tpu::runtime {

// These go through the executor. `source` may change as soon as the upload returns.
ir::Value upload(int device, const void* source, ir::DType dtype, const ir::Dims& shape);
// These take ready values. A download waits, and throws if the program failed while it ran.
void download(const ir::Value& value, void* destination);
ir::Value copy_to_device(const ir::Value& value, int device);

// What executors are made of.

// As Platform::require_memory.
void require_memory(Device& device, int64_t bytes);
// Throws if the device has a limit that these bytes would pass. For what the plugin cannot yet see.
void require_room(Device& device, int64_t bytes);
// Under that limit, if there is one.
int64_t free_bytes(Device& device);
pjrt::Buffer send(const Device& device, const void* source, ir::DType dtype, const ir::Dims& shape);
// It may wait on the host; see runtime/uploads.h.
ir::Value make_upload(Device& device, const void* source, ir::DType dtype, const ir::Dims& shape);
pjrt::Buffer upload_words(const Device& device, std::span<const uint32_t> words);
void copy_to_host(const ir::Value& value, void* destination);

}  // namespace tpu::runtime
