#include "torch/tensor/view.h"

#include "ir/build/math.h"
#include "ir/build/strided.h"
#include "runtime/executors/executor.h"
#include "runtime/transfer.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/recomputation.h"
#include "torch/tensor/tape.h"

namespace tpu::device {
namespace {

using namespace ir;

Geometry geometry_of(const at::Tensor& tensor) {
  return {to_dims(tensor.sizes()), to_dims(tensor.strides()), tensor.storage_offset()};
}

int64_t storage_bytes(const at::Tensor& tensor) {
  return static_cast<int64_t>(tensor.storage().nbytes());
}

Value fit(const Value& x, int64_t count) {
  return x.numel() == count ? x : resize(flatten(x), {count});
}

// The lazy conjugation and negation of a view. Each is its own inverse.
Value apply_flags(const at::Tensor& tensor, Value x) {
  if (tensor.is_conj()) x = conj(x);
  if (tensor.is_neg()) x = -x;
  return x;
}

// Every op reads and writes, and a builder that changes nothing still counts a reference.
bool has_shape_of(const at::Tensor& tensor, const Value& x) {
  return std::ranges::equal(tensor.sizes(), x.shape());
}

// Uploading a buffer again in another type, once, spares every later program the conversion, for
// which a TPU would pad each element to a whole tile.
Value retype(const at::Tensor& tensor, const Value& stored, DType dtype) {
  runtime::Slot& slot = slot_of(tensor.storage());
  std::vector<std::byte> host(stored.bytes());
  runtime::download(stored, host.data());
  const Dims shape =
      covers_storage(tensor) ? stored_shape(tensor) : Dims{stored.bytes() / width(dtype)};
  Value typed = runtime::upload(slot.device(), host.data(), dtype, shape);
  slot.replace(stored, typed);
  return typed;
}

// What the tensor's storage has `stored`, as elements of `dtype`.
Value contents(const at::Tensor& tensor, Value stored, DType dtype) {
  const int64_t count = storage_bytes(tensor) / width(dtype);
  if (Tape* tape = Tape::current(); tape != nullptr && !stored) {
    const bool is_whole = covers_storage(tensor) && width(dtype) == tensor.element_size();
    stored = tape->stand_for_empty(tensor.storage(), dtype,
                                   is_whole ? stored_shape(tensor) : Dims{count});
  }
  if (!stored) return zeros({count}, dtype);
  if (stored.dtype() == dtype) return stored;
  // torch.load uploads a storage as plain bytes.
  if (stored.dtype() == DType::U8 && stored.shape() == Dims{count * width(dtype)} &&
      dtype != DType::Bool && runtime::is_ready(stored) &&
      runtime::data_of(stored.node()).source == runtime::Data::Source::Host) {
    return retype(tensor, stored, dtype);
  }
  return reinterpret(stored, dtype, count);
}

// A storage can be shrunk under its tensors, as FSDP does.
void require_in_bounds(const at::Tensor& tensor) {
  const int64_t end = tensor.storage_offset() + extent(tensor);
  TORCH_CHECK(end * tensor.element_size() <= storage_bytes(tensor), "a tensor of sizes ",
              tensor.sizes(), " reaches beyond its storage of ", storage_bytes(tensor), " bytes");
}

Value scattered_in_storage(const at::Tensor& tensor, const Value& value) {
  if (value->op != Op::Scatter) return {};
  const Value old = slot_of(tensor.storage()).get();
  return old ? scatter_through_view(old, to_dims(tensor.strides()), tensor.storage_offset(), value)
             : Value();
}

c10::Scalar only_element(const at::Tensor& tensor) {
  // Python's numbers arrive as these two, and are worth a shortcut past the dispatcher.
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    if (tensor.scalar_type() == c10::kDouble) return *tensor.const_data_ptr<double>();
    if (tensor.scalar_type() == c10::kLong) return *tensor.const_data_ptr<int64_t>();
  }
  return tensor.item();
}

}  // namespace

int64_t extent(const at::Tensor& tensor) {
  int64_t span = 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    span += (tensor.size(axis) - 1) * tensor.stride(axis);
  return span;
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() &&
         tensor.numel() * tensor.element_size() == storage_bytes(tensor);
}

Dims stored_shape(const at::Tensor& tensor) {
  const Geometry view = geometry_of(tensor);
  return tensor.is_contiguous() ? view.sizes : select_axes(view.sizes, view.memory_order());
}

Value reinterpret(const Value& value, DType dtype, int64_t count) {
  if (value.dtype() == dtype) return fit(value, count);
  if (value.dtype() == DType::Bool) return reinterpret(convert(value, DType::U8), dtype, count);
  if (dtype == DType::Bool) return convert(reinterpret(value, DType::U8, count), dtype);
  if (is(value.dtype(), kComplex)) {
    const int64_t last = value.rank();
    return reinterpret(concat({unsqueeze(real(value), last), unsqueeze(imag(value), last)}, last),
                       dtype, count);
  }
  if (is(dtype, kComplex)) {
    const Value pairs = reshape(reinterpret(value, real_dtype(dtype), 2 * count), {count, 2});
    return flatten(complex(narrow(pairs, 1, 0, 1), narrow(pairs, 1, 1, 1)));
  }
  const int64_t parts = width(dtype) / width(value.dtype());
  if (parts <= 1) return fit(bitcast(value, dtype), count);
  return bitcast(reshape(fit(value, count * parts), {count, parts}), dtype);
}

Value read(const at::Tensor& tensor, DType dtype) {
  if (tensor.is_cpu())
    return reshape(to_value(only_element(tensor), dtype), to_dims(tensor.sizes()));
  Value value = read(tensor);
  if (value.dtype() != dtype) value = convert(value, dtype);
  return value;
}

Value read(const at::Tensor& tensor) {
  const DType dtype = to_dtype(tensor.scalar_type());
  if (tensor.is_cpu()) return read(tensor, dtype);
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return zeros(to_dims(tensor.sizes()), dtype);
  Value stored = hold_back_if_recomputing(
      tensor.storage(), contents(tensor, Operation::read(slot_of(tensor.storage())), dtype));
  if (tensor.is_contiguous() && covers_storage(tensor)) {
    if (!has_shape_of(tensor, stored)) stored = reshape(stored, to_dims(tensor.sizes()));
    return apply_flags(tensor, std::move(stored));
  }
  require_in_bounds(tensor);
  const Geometry view = geometry_of(tensor);
  return apply_flags(tensor, ViewDecoder(stored.shape(), view).read(stored));
}

void write(const at::Tensor& tensor, const Value& value) {
  if (tensor.numel() == 0) return;
  note_write(tensor.storage());
  Value fitted = convert(value, to_dtype(tensor.scalar_type()));
  if (!has_shape_of(tensor, fitted)) fitted = broadcast_to(fitted, to_dims(tensor.sizes()));
  fitted = apply_flags(tensor, std::move(fitted));
  if (Value scattered = scattered_in_storage(tensor, fitted))
    return Operation::write(tensor, std::move(scattered), /*is_whole=*/false);
  if (covers_storage(tensor)) {
    if (!tensor.is_contiguous()) fitted = ViewDecoder::in_memory_order(fitted, geometry_of(tensor));
    return Operation::write(tensor, std::move(fitted), /*is_whole=*/true);
  }
  require_in_bounds(tensor);
  const Value old = slot_of(tensor.storage()).get();
  // As booleans, the other bytes of the storage would all become 0 or 1.
  const bool as_bytes = fitted.dtype() == DType::Bool && old && old.dtype() != DType::Bool;
  const Value stored = contents(tensor, old, as_bytes ? DType::U8 : fitted.dtype());
  const Geometry view = geometry_of(tensor);
  Value updated = ViewDecoder(stored.shape(), view).write(stored, convert(fitted, stored.dtype()));
  // Bytes at the end of the storage may be too few for an element of this dtype.
  if (const int64_t bytes = storage_bytes(tensor); updated.bytes() < bytes) {
    const Value before =
        old ? flatten(reinterpret(old, DType::U8, bytes)) : zeros({bytes}, DType::U8);
    updated = update(before, flatten(reinterpret(updated, DType::U8, updated.bytes())), {0});
  }
  Operation::write(tensor, std::move(updated), /*is_whole=*/false);
}

void store_as(const at::Tensor& tensor) {
  const runtime::Executor& executor = runtime::Executor::current();
  if (!executor.runs_what_is_recorded || executor.is_dry || !covers_storage(tensor)) return;
  const Value stored = slot_of(tensor.storage()).get();
  const DType dtype = to_dtype(tensor.scalar_type());
  if (stored && runtime::is_ready(stored) && stored.bytes() == storage_bytes(tensor) &&
      (stored.dtype() != dtype || stored.shape() != stored_shape(tensor))) {
    retype(tensor, stored, dtype);
  }
}

at::Tensor to_tensor(const Value& value, c10::DeviceIndex device) {
  at::Tensor tensor = empty(to_sizes(value.shape()), to_scalar_type(value.dtype()), device);
  write(tensor, value);
  return tensor;
}

}  // namespace tpu::device
