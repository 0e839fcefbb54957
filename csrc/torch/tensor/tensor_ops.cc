// The ops that make tensors and views. They record nothing, unless a storage grows.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "runtime/runtime.h"
#include "torch/dispatch/registration.h"
#include "torch/tensor/addresses.h"
#include "torch/tensor/allocator.h"

namespace tpu::device {
namespace {

using at::Tensor;
using c10::IntArrayRef;

c10::DeviceIndex checked_device(std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return device ? device->index() : c10::DeviceIndex{-1};
}

bool fills_new_memory() {
  const at::Context& context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory();
}

Tensor filled_if_asked(Tensor tensor) {
  if (!fills_new_memory() || tensor.numel() == 0) return tensor;
  // By way of the storage, since the strides may overlap.
  Tensor all =
      tensor.as_strided({static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize())}, {1});
  at::native::fill_empty_deterministic_(all);
  return tensor;
}

Tensor empty_op(IntArrayRef sizes, std::optional<c10::ScalarType> type,
                std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  return filled_if_asked(
      empty(sizes, c10::dtype_or_default(type), checked_device(device, pinned), format));
}

Tensor empty_strided_op(IntArrayRef sizes, IntArrayRef strides, std::optional<c10::ScalarType> type,
                        std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                        std::optional<bool> pinned) {
  return filled_if_asked(
      empty_strided(sizes, strides, c10::dtype_or_default(type), checked_device(device, pinned)));
}

// Derivatives use these. They are never written, and so never get a buffer.
Tensor zero_tensor(IntArrayRef sizes, std::optional<c10::ScalarType> type,
                   std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                   std::optional<bool> pinned) {
  const Tensor model = empty(sizes, c10::dtype_or_default(type), checked_device(device, pinned));
  Tensor zeros = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(model.storage()),
      c10::DispatchKeySet({c10::DispatchKey::PrivateUse1, c10::DispatchKey::ZeroTensor}),
      model.dtype());
  zeros.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return zeros;
}

// Null strides mean contiguous ones. The storage grows first, so a failure changes nothing.
void set_geometry(const Tensor& self, IntArrayRef sizes, IntArrayRef strides, int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  const bool contiguous = strides.data() == nullptr;
  const size_t bytes =
      contiguous ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
                 : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (c10::multiply_integers(sizes) > 0 && bytes > self.storage().nbytes())
    resize_storage(self.storage(), bytes);
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  contiguous ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  impl->set_storage_offset(offset);
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes,
                     std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(format != c10::MemoryFormat::Preserve, "Unsupported memory format Preserve");
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() != sizes) set_geometry(self, sizes, {}, self.storage_offset());
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_new_memory()) at::native::fill_resize_deterministic_(self, old_bytes);
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  require_replaceable(self.storage());
  if (const auto owner = has_slot(storage) ? std::nullopt : find_owner(storage)) {
    TORCH_CHECK(owner->offset % self.itemsize() == 0,
                "set_: expected a slice of a storage that begins at a multiple of ",
                self.itemsize(), " bytes, but it begins at ", owner->offset);
    offset += static_cast<int64_t>(owner->offset / self.itemsize());
    storage = owner->storage;
  }
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides,
                              /*check_offset_in_bounds=*/false);
  set_geometry(self, sizes, strides, offset);
  return self;
}

Tensor& set_empty(Tensor& self) {
  return set_storage(self, empty({0}, self.scalar_type(), self.device().index()).storage(), 0, {0},
                     {});
}

// With this, module.to("tpu") swaps the data of each Parameter and so keeps weights tied.
bool can_swap_data(const Tensor& self, const Tensor& other) {
  const auto is_plain = [](const Tensor& tensor) {
    return tensor.layout() == c10::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           (tensor.is_cpu() || tensor.is_cuda() || tensor.is_privateuseone()) &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  if (runtime::Executor::current().is_dry && is_plain(self) && is_plain(other)) {
    require_replaceable(self.storage());
    TORCH_CHECK(
        !self.is_cpu() || !other.is_privateuseone() ||
            !runtime::is_stand_in(slot_of(other.storage()).get()),
        "while a run is being planned, moving a large module to \"tpu\" would lose its weights. "
        "Give it to plan as an argument, or make it on the device \"meta\"");
  }
  return self.key_set() == other.key_set() || (is_plain(self) && is_plain(other));
}

void record_stream(Tensor& /*self*/, c10::Stream /*stream*/) {}

}  // namespace

void register_tensor_ops(torch::Library& aten) {
  aten.impl("empty.memory_format", empty_op);
  aten.impl("empty_strided", empty_strided_op);
  aten.impl("_efficientzerotensor", zero_tensor);
  aten.impl("resize_", resize);
  aten.impl("set_", set_empty);
  aten.impl("set_.source_Storage",
            static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  aten.impl("set_.source_Storage_storage_offset", set_storage);
  aten.impl("set_.source_Tensor", at::native::set_tensor_);
  aten.impl("is_set_to", at::native::is_set_to);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("unfold", at::native::unfold);
  aten.impl("view_as_real", at::native::view_as_real);
  aten.impl("view_as_complex", at::native::view_as_complex);
  aten.impl("_has_compatible_shallow_copy_type", can_swap_data);
  aten.impl("record_stream", record_stream);
}

}  // namespace tpu::device
