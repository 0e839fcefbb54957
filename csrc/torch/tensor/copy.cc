// Copies in every direction. Conversions between dtypes and layouts happen on the host when
// one side is there, so that loading and reading compile nothing.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "runtime/transfer.h"
#include "torch/dispatch/recording.h"
#include "torch/dispatch/registration.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

using at::Tensor;

constexpr const char* kCopy = "aten::copy_";
constexpr uint32_t kCopyId = 0;

bool is_plain(const Tensor& tensor) { return !tensor.is_conj() && !tensor.is_neg(); }

bool same_layout(const Tensor& a, const Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && is_plain(a) &&
         is_plain(b) && (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

// Gives the whole of `destination`, a tensor that covers its storage, the contents of `source`.
void upload_whole(const Tensor& source, const Tensor& destination) {
  Tensor staged = source;
  if (!same_layout(source, destination)) {
    staged = at::detail::empty_strided_cpu(destination.sizes(), destination.strides(),
                                           destination.scalar_type());
    staged.copy_(source);
  }
  runtime::Slot& slot = slot_of(destination.storage());
  slot.set(runtime::upload(slot.device(), staged.const_data_ptr(), to_dtype(staged.scalar_type()),
                           stored_shape(destination)));
  runtime::Runtime::get()
      .device(slot.device())
      .cut_policy.record_upload(runtime::current_recorder(), static_cast<int64_t>(staged.nbytes()));
}

// The buffer of a tensor's storage, or nothing if it was never written.
ir::Value finished_value(const Tensor& tensor) {
  runtime::Executor::current().require_values();
  return runtime::ready_value(slot_of(tensor.storage()));
}

// A contiguous copy of `view`, made by a program of its own so that the one that computes its
// storage is the same whichever part is read.
Tensor extract(const Tensor& view) {
  finished_value(view);
  const Operation operation(kCopy, view.device().index());
  return to_tensor(read(view), view.device().index());
}

// Up to here, fetching too much costs less than running a program to pick the view.
constexpr size_t kSmallBytes = 256 << 10;

// And up to here, it costs less than picking many times.
constexpr size_t kMostKeptBytes = 16 << 20;
constexpr int64_t kManyPicks = 256;

bool should_pick(const Tensor& view, const ir::Value& stored) {
  thread_local std::weak_ptr<ir::Resource> latest;
  thread_local int64_t picks = 0;
  const size_t whole = view.storage().nbytes();
  if (whole <= std::max(kSmallBytes, 2 * view.nbytes())) return false;
  if (!stored || whole > kMostKeptBytes) return true;
  const auto& resource = stored->as<ir::attr::Data>().resource;
  picks = latest.lock() == resource ? picks + 1 : 0;
  latest = resource;
  return picks < kManyPicks;
}

// A loop over the elements of a tensor reads one storage again and again, so the latest is kept.
Tensor bytes_of(const ir::Value& stored, size_t count, size_t wanted) {
  thread_local std::weak_ptr<ir::Resource> latest;
  thread_local Tensor latest_bytes;
  const auto& resource = stored->as<ir::attr::Data>().resource;
  if (latest.lock() == resource && latest_bytes.nbytes() == count) return latest_bytes;
  Tensor bytes = at::detail::empty_cpu({static_cast<int64_t>(count)}, c10::kByte);
  runtime::download(stored, bytes.mutable_data_ptr());
  if (count <= kSmallBytes || count > 2 * wanted)
    std::tie(latest, latest_bytes) = std::tie(resource, bytes);
  return bytes;
}

// A CPU tensor with the same sizes, strides and offset, over a copy of the whole storage.
Tensor mirror(const Tensor& source, const ir::Value& stored) {
  const size_t count = source.storage().nbytes();
  const Tensor memory =
      stored ? bytes_of(stored, count, source.nbytes())
             : Tensor(at::detail::empty_cpu({static_cast<int64_t>(count)}, c10::kByte)).zero_();
  Tensor host = at::detail::empty_cpu({0}, source.scalar_type());
  host.unsafeGetTensorImpl()->set_storage_keep_dtype(memory.storage());
  host = host.as_strided(source.sizes(), source.strides(), source.storage_offset());
  host._set_conj(source.is_conj());
  host._set_neg(source.is_neg());
  return host;
}

// Comes before the copy, so that a failed read changes nothing on the host.
void raise_errors(const Tensor& source, const ir::Value& stored, uint64_t before_read) {
  const runtime::Slot& slot = slot_of(source.storage());
  const uint64_t launch = stored ? runtime::data_of(stored.node()).launch_number : 0;
  runtime::Runtime::get().errors.raise_for_read(slot.doubt(), {slot.device(), launch, before_read});
}

void download(const Tensor& source, const Tensor& destination,
              uint64_t before_read = runtime::Launch::latest_number()) {
  const ir::Value stored = finished_value(source);
  if (should_pick(source, stored)) return download(extract(source), destination, before_read);
  raise_errors(source, stored, before_read);
  if (stored && covers_storage(source) && same_layout(source, destination)) {
    runtime::download(stored, destination.mutable_data_ptr());
  } else {
    destination.copy_(mirror(source, stored));
  }
  runtime::Runtime::get().device(source.device().index()).queue.raise_failure();
}

// What `source` holds, as a value of `device`.
ir::Value fetch(const Tensor& source, c10::ScalarType type, c10::Device device, Operation& copy) {
  if (source.device() == device || (source.is_cpu() && source.numel() == 1)) {
    return read(source, to_dtype(type));
  }
  if (source.is_privateuseone()) {
    const Tensor whole = extract(source);
    copy.depend_on(slot_of(whole.storage()).doubt());
    return runtime::copy_to_device(finished_value(whole), device.index());
  }
  const Tensor staged = empty(source.sizes(), type, device.index());
  upload_whole(source, staged);
  return read(staged);
}

Tensor copy_from(const Tensor& source, const Tensor& destination, bool /*non_blocking*/) {
  at::assert_no_internal_overlap(destination);
  if (source.sizes() != destination.sizes()) {
    const auto sizes = at::infer_size_dimvector(destination.sizes(), source.sizes());
    TORCH_CHECK(destination.sizes() == sizes, "output with shape ", destination.sizes(),
                " doesn't match the broadcast shape ", c10::IntArrayRef(sizes));
  }
  if (destination.numel() == 0) return destination;
  if (source.is_complex() && !destination.is_complex() && destination.scalar_type() != c10::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  translate_errors([&] {
    if (!destination.is_privateuseone()) {
      destination.is_cpu() ? download(source, destination) : void(destination.copy_(source.cpu()));
    } else if (!source.is_privateuseone() && !source.is_cpu()) {
      destination.copy_(source.cpu());
    } else if (source.is_cpu() && source.numel() == destination.numel() && is_plain(destination) &&
               covers_storage(destination)) {
      upload_whole(source, destination);
    } else {
      if (source.device() == destination.device())
        at::assert_no_partial_overlap(destination, source);
      {
        Operation copy(kCopy, destination.device().index(), &destination);
        write(destination, fetch(source, destination.scalar_type(), destination.device(), copy));
      }
      finish_op(destination.device().index(), kCopyId);
    }
  });
  return destination;
}

// Unlike _copy_from, this sees conjugated and negated views as they are.
Tensor& copy_into(Tensor& self, const Tensor& source, bool non_blocking) {
  TORCH_CHECK(!self._is_zerotensor(),
              "ZeroTensors are immutable. Please materialize the tensor using `.clone()`");
  if (source._is_zerotensor()) return self.zero_();
  if (!self.is_same(source)) copy_from(source, self, non_blocking);
  return self;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& destination) {
  return copy_from(source, destination.resize_(source.sizes()), false);
}

c10::Scalar local_scalar(const Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "Empty tensor not supported: it has no number to read");
  const Tensor host = at::detail::empty_cpu({}, self.scalar_type());
  copy_from(self.dim() == 0 ? self : self.as_strided({}, {}), host, false);
  return host.item();
}

// A clone already shares its value until one of the two is written.
Tensor lazy_clone(const Tensor& self) { return self.clone(); }

}  // namespace

void register_copy_ops(torch::Library& aten) {
  aten.impl("copy_", copy_into);
  aten.impl("_copy_from", copy_from);
  aten.impl("_copy_from_and_resize", copy_from_and_resize);
  aten.impl("_local_scalar_dense", local_scalar);
  aten.impl("_lazy_clone", lazy_clone);
}

}  // namespace tpu::device
