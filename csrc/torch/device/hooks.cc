// What PyTorch asks of an accelerator. None of it starts PJRT.
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "runtime/runtime.h"
#include "torch/device/generator.h"
#include "torch/device/guard.h"
#include "torch/dispatch/registration.h"
#include "torch/tensor/allocator.h"

namespace tpu::device {
namespace {

// PJRT stages uploads itself, so pinned memory is ordinary memory that is known to be pinned.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto& allocator = *new PinnedAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* pointer = c10::alloc_cpu(bytes);
    if (pointer != nullptr) {
      const std::scoped_lock lock(mutex_);
      blocks_[static_cast<const char*>(pointer)] = bytes;
      stats_.allocations.increase(1);
      stats_.allocated_bytes.increase(bytes);
    }
    return {pointer, pointer, release, c10::DeviceType::CPU};
  }

  bool contains(const void* pointer) {
    const auto* address = static_cast<const char*>(pointer);
    const std::scoped_lock lock(mutex_);
    const auto after = blocks_.upper_bound(address);
    return after != blocks_.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  // Copies are done with host memory when they return.
  bool record_event(void* pointer, void* /*context*/, c10::Stream /*stream*/) override {
    return contains(pointer);
  }
  void empty_cache() override {}
  at::HostStats get_stats() override {
    const std::scoped_lock lock(mutex_);
    return stats_;
  }
  void reset_accumulated_stats() override {
    const std::scoped_lock lock(mutex_);
    stats_.allocations.reset_accumulated();
    stats_.allocated_bytes.reset_accumulated();
  }
  void reset_peak_stats() override {
    const std::scoped_lock lock(mutex_);
    stats_.allocations.reset_peak();
    stats_.allocated_bytes.reset_peak();
  }

 private:
  static void release(void* pointer) {
    if (pointer == nullptr) return;
    PinnedAllocator& self = get();
    {
      const std::scoped_lock lock(self.mutex_);
      self.stats_.allocations.decrease(1);
      self.stats_.allocated_bytes.decrease(
          self.blocks_.extract(static_cast<const char*>(pointer)).mapped());
    }
    c10::free_cpu(pointer);
  }

  std::mutex mutex_;
  std::map<const char*, size_t> blocks_;
  at::HostStats stats_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override {
    return runtime::Runtime::get().started();
  }

  c10::DeviceIndex deviceCount() const override { return guard().deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return guard().exchangeDevice({kTpu, device}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }
  bool isPinnedPtr(const void* pointer) const override {
    return PinnedAllocator::get().contains(pointer);
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }

  static const c10::impl::DeviceGuardImplInterface& guard() {
    return *c10::impl::getDeviceGuardImpl(kTpu);
  }
};

}  // namespace

void register_hooks() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::setHostAllocator(kTpu, &PinnedAllocator::get());
}

}  // namespace tpu::device
