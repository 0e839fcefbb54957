#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/slot.h"

namespace tpu::device {

// Neither allocates on the device: memory is taken when a program produces a value.
at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType type, c10::DeviceIndex device,
                 std::optional<c10::MemoryFormat> format = std::nullopt);
at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType type,
                         c10::DeviceIndex device);

// While one lives, it lists the storages that its thread makes.
class StorageWatch {
 public:
  StorageWatch();
  StorageWatch(const StorageWatch&) = delete;
  StorageWatch& operator=(const StorageWatch&) = delete;
  ~StorageWatch();

  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> made;

 private:
  StorageWatch* previous_;
};

// False for one that was made from an address.
bool has_slot(const c10::Storage& storage);
runtime::Slot& slot_of(const c10::Storage& storage);
// Throws if it is real, while a run is being planned.
void require_replaceable(const c10::Storage& storage);
// Keeps as much of the contents as fits.
void resize_storage(const c10::Storage& storage, size_t bytes);

}  // namespace tpu::device
