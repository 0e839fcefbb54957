// What holds a device's memory, and how much it may.
#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>

#include "runtime/buffer.h"
#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/python/bindings.h"
#include "torch/tensor/allocator.h"

namespace tpu::python {
namespace {

using diagnostics::MemoryUse;

MemoryUse& use_of(c10::DeviceIndex index) {
  return runtime::Runtime::get().device(device::resolve_device(index)).memory;
}

// Of its buffer, as in the records; or 0 if it has none.
uint64_t address_of(const c10::Storage& storage) {
  if (!device::has_slot(storage)) return 0;
  const ir::Value value = device::slot_of(storage).peek().ready;
  try {
    return value ? runtime::data_of(value.node()).allocation()->address() : 0;
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace

void bind_memory(py::module_& module) {
  using Record = MemoryUse::Record;
  py::class_<Record>(module, "BufferRecord")
      .def_readonly("address", &Record::address)
      .def_readonly("bytes", &Record::bytes)
      .def_readonly("dtype", &Record::dtype)
      .def_readonly("shape", &Record::shape)
      .def_readonly("origin", &Record::origin)
      .def_readonly("is_freed", &Record::is_freed)
      .def_readonly("time", &Record::time);
  module.def("live_buffers",
             unlocked(+[](c10::DeviceIndex index) { return use_of(index).live_buffers(); }));
  module.def("memory_history",
             unlocked(+[](c10::DeviceIndex index) { return use_of(index).history(); }));
  module.def("keep_memory_history",
             unlocked(+[](c10::DeviceIndex index, size_t length, bool clears) {
               use_of(index).keep_history(length, clears);
             }));
  module.def("cap_memory", unlocked(+[](c10::DeviceIndex index, std::optional<int64_t> bytes) {
               use_of(index).cap = bytes.value_or(MemoryUse::kNoCap);
             }));
  module.def("buffer_address", [](const py::handle& storage) {
    const c10::Storage own = torch::createStorage(storage.ptr());
    return without_lock([&] { return address_of(own); });
  });
}

}  // namespace tpu::python
