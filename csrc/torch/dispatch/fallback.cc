// Ops without a lowering run on the host. Each is counted, and warns once.
#include "torch/dispatch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include <unordered_set>

#include "host/settings.h"
#include "runtime/runtime.h"
#include "torch/device/generator.h"
#include "torch/dispatch/call.h"
#include "torch/dispatch/registration.h"
#include "torch/tensor/convert.h"

namespace tpu::device {
namespace {

c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op, const c10::Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

// A random op gets a host generator seeded from the device's, which stays in charge.
void seed_generators(const c10::OperatorHandle& op, c10::Stack& stack, c10::DeviceIndex device) {
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto optional = arguments[i].type()->cast<c10::OptionalType>();
    if (!optional || optional->getElementType()->kind() != c10::TypeKind::GeneratorType) continue;
    c10::IValue& generator = torch::jit::peek(stack, i, arguments.size());
    generator = at::detail::createCPUGenerator(
        next_random_key(generator.toOptional<at::Generator>(), device));
  }
}

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::Device device = common_device(arguments_of(op, *stack), op.schema().name().c_str());
  announce_fallback(op);
  seed_generators(op, *stack, device.index());
  // A factory names its device in an argument, and would be sent straight back here.
  const auto target = op.schema().argumentIndexWithName("device");
  if (target)
    torch::jit::peek(*stack, *target, op.schema().arguments().size()) = c10::Device(c10::kCPU);
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  for (size_t i = 0; target && i < op.schema().returns().size(); ++i) {
    c10::IValue& result = torch::jit::peek(*stack, i, op.schema().returns().size());
    if (result.isTensor()) result = result.toTensor().to(device);
  }
}

}  // namespace

void announce_fallback(const c10::OperatorHandle& op) {
  const std::string name = c10::toString(op.operator_name());
  if (!translate_errors([&] { return runtime::Executor::current().admit_fallback(name); })) return;
  TORCH_CHECK_NOT_IMPLEMENTED(!translate_errors(settings::fallback_is_error), name,
                              " has no kernel for device \"tpu\", and TORCH_TPU_FALLBACK=error "
                              "forbids running it on the CPU. Set it to warn to allow that");
  ++runtime::Runtime::get().diagnostics.metrics.cpu_fallbacks;
  static std::mutex mutex;
  static auto& warned = *new std::unordered_set<std::string>;
  std::unique_lock lock(mutex);
  const bool first = warned.insert(name).second;
  lock.unlock();
  if (first) {
    TORCH_WARN(name,
               " has no kernel for device \"tpu\", so it runs on the CPU. That waits for the "
               "device and copies its tensors both ways.");
  }
}

void register_fallback(torch::Library& all) {
  all.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

}  // namespace tpu::device
