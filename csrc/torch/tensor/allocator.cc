#include "torch/tensor/allocator.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "host/memory.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/dispatch/registration.h"
#include "torch/tensor/addresses.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/tape.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

void delete_slot(void* slot) {
  // In a forked child, the runtime's locks may be held by threads that no longer exist.
  if (!runtime::Runtime::get().in_bad_fork()) delete static_cast<runtime::Slot*>(slot);
}

// Libraries compare data pointers to find tied weights, so each storage gets a range of its
// own. It lies above every address that a process can map, and is never dereferenced.
void* reserve_addresses(size_t bytes) {
  constexpr uint64_t kBase = uint64_t{1} << 62;
  constexpr uint64_t kAlignment = 512;
  static std::atomic<uint64_t> next{0};
  const uint64_t start =
      next.fetch_add((bytes / kAlignment + 1) * kAlignment, std::memory_order_relaxed);
  return reinterpret_cast<void*>(kBase + start % (kBase / 2));  // NOLINT(performance-no-int-to-ptr)
}

c10::CachingAllocator::Stat to_stat(const diagnostics::MemoryUse::Amount& amount) {
  return {.current = amount.current,
          .peak = amount.peak,
          .allocated = amount.allocated,
          .freed = amount.freed};
}

class Allocator final : public c10::DeviceAllocator {
 public:
  // With an index of -1, it allocates on the current device.
  explicit Allocator(c10::DeviceIndex device) : device_(device) {}

  static Allocator* of(c10::DeviceIndex device) {
    static const auto allocators = [] {
      std::array<Allocator*, runtime::kMostDevices + 1> all{};
      for (size_t i = 0; i < all.size(); ++i)
        all[i] = new Allocator(static_cast<c10::DeviceIndex>(i - 1));
      return all;
    }();
    return allocators.at(device + 1);
  }

  c10::DataPtr allocate(size_t bytes) override {
    // Starting here reports a wrong setting or a missing plugin at the first tensor.
    translate_errors([] { runtime::Runtime::get().backend(); });
    const c10::DeviceIndex device = resolve_device(device_);
    return {reserve_addresses(bytes), new runtime::Slot(device), delete_slot, {kTpu, device}};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "memory of device \"tpu\" cannot be copied by address");
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    runtime::Runtime& runtime = runtime::Runtime::get();
    if (runtime.started() && !runtime.in_bad_fork())
      runtime.backend().platform->release_cached_memory();
  }
  // PJRT frees a buffer once its last use has run, so there is nothing to track.
  void recordStream(const c10::DataPtr& /*pointer*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const auto use = launched_use(device).snapshot();
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                        &stats.requested_bytes}) {
      bytes->front() = to_stat(use.bytes);
    }
    for (auto* count : {&stats.allocation, &stats.segment, &stats.active}) {
      count->front() = to_stat(use.buffers);
    }
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    launched_use(device).reset_totals();
  }
  void resetPeakStats(c10::DeviceIndex device) override { launched_use(device).reset_peak(); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const int64_t used = launched_use(device).snapshot().bytes.current;
    const auto memory = translate_errors([&] {
      runtime::Runtime& runtime = runtime::Runtime::get();
      return runtime.backend().client.memory(runtime.pjrt_device(resolve_device(device)));
    });
    // The plugin counts the padding of layouts, and we count what it has yet to allocate.
    if (memory)
      return {std::max<int64_t>(memory->limit - std::max(used, memory->in_use), 0), memory->limit};
    // Devices with no limit of their own share the host's memory.
    const host::HostMemory host = host::host_memory();
    return {std::min(host.available, host.total) / device_count(), host.total / device_count()};
  }

 private:
  // Pending tensors take no memory yet, but whoever asks expects them to be counted.
  static diagnostics::MemoryUse& launched_use(c10::DeviceIndex index) {
    const c10::DeviceIndex device = resolve_device(index);
    if (runtime::Runtime::get().started()) translate_errors([&] { runtime::cut(device); });
    return runtime::Runtime::get().device(device).memory;
  }

  c10::DeviceIndex device_;
};

thread_local constinit StorageWatch* watch = nullptr;

at::Tensor watched(at::TensorBase tensor) {
  if (watch != nullptr) watch->made.push_back(tensor.storage().getWeakStorageImpl());
  if (Tape* tape = Tape::current()) tape->note_new(tensor.storage());
  return at::Tensor(std::move(tensor));
}

}  // namespace

StorageWatch::StorageWatch() : previous_(std::exchange(watch, this)) {}
StorageWatch::~StorageWatch() { watch = previous_; }

at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType type, c10::DeviceIndex device,
                 std::optional<c10::MemoryFormat> format) {
  to_dtype(type);
  return watched(
      at::detail::empty_generic(sizes, Allocator::of(resolve_device(device)), kKeys, type, format));
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType type,
                         c10::DeviceIndex device) {
  to_dtype(type);
  return watched(at::detail::empty_strided_generic(
      sizes, strides, Allocator::of(resolve_device(device)), kKeys, type));
}

bool has_slot(const c10::Storage& storage) {
  return storage.data_ptr().get_deleter() == delete_slot;
}

runtime::Slot& slot_of(const c10::Storage& storage) {
  if (has_slot(storage)) {
    auto& own = *static_cast<runtime::Slot*>(storage.data_ptr().get_context());
    return Tape::current() == nullptr ? own : Tape::current()->slot_for(storage, own);
  }
  const std::optional<Owner> owner = find_owner(storage);
  TORCH_CHECK(
      owner && owner->storage.nbytes() == storage.nbytes(),
      "this storage is not memory of device \"tpu\": it was freed, or made from an address");
  return slot_of(owner->storage);
}

void require_replaceable(const c10::Storage& storage) {
  if (has_slot(storage)) translate_errors([&] { slot_of(storage).require_writable(); });
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  require_replaceable(storage);
  TORCH_CHECK(
      Tape::current() == nullptr || storage.nbytes() == 0 || !Tape::current()->has_shadow(storage),
      "a tensor from outside a graph cannot be resized while that is being captured");
  c10::DataPtr resized = Allocator::of(storage.device().index())->allocate(bytes);
  if (bytes > 0 && storage.nbytes() > 0) {
    translate_errors([&] {
      runtime::DoubtPtr doubt;
      if (const ir::Value old = slot_of(storage).get(nullptr, &doubt)) {
        const auto size = static_cast<int64_t>(bytes);
        const ir::DType dtype = size % width(old.dtype()) == 0 ? old.dtype() : ir::DType::U8;
        static_cast<runtime::Slot*>(resized.get_context())
            ->set(reinterpret(old, dtype, size / width(dtype)), doubt);
      }
    });
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
  if (Tape* tape = Tape::current()) tape->note_new(storage);
}

void register_allocators() { c10::SetAllocator(kTpu, Allocator::of(-1)); }

}  // namespace tpu::device
