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
AllocationPtr allocate_from_host(Device& device, const void* source, ir::DType dtype,
                                 const ir::Dims& shape);
pjrt::Buffer upload_words(const Device& device, std::span<const uint32_t> words);
void copy_to_host(const ir::Value& value, void* destination);
// The memory of an input, once it has the padding that a program expects.
AllocationPtr padded_as(const ir::Node* input, const ir::Dims& shape);

}  // namespace tpu::runtime
