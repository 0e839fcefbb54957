#pragma once

#include <c10/core/Device.h>

namespace tpu::device {

inline constexpr c10::DeviceType kTpu = c10::DeviceType::PrivateUse1;

int device_count() noexcept;
c10::DeviceIndex current_device();
// Turns -1 into the current device, and any index of a rank into its own. Throws if there is no
// such device.
c10::DeviceIndex resolve_device(c10::DeviceIndex index);

// While `body` runs, PyTorch counts no devices on this thread.
void without_devices(void (*body)());

}  // namespace tpu::device
