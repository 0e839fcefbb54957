// torch_tpu._C. All of it is private; src/torch_tpu holds the public interface.
#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Generator.h>

#include "host/interrupt.h"
#include "platform/cpu/kernels/kernels.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "torch/device/generator.h"
#include "torch/device/guard.h"
#include "torch/device/lapack.h"
#include "torch/dispatch/recording.h"
#include "torch/dispatch/registration.h"
#include "torch/python/bindings.h"
#include "torch/tensor/addresses.h"

namespace tpu::python {
namespace {

using runtime::Runtime;

void tell_python(const diagnostics::Report& report) {
  const py::gil_scoped_acquire lock;
  const bool compiled = report.kind == diagnostics::Report::Kind::Compilation;
  py::module_::import("torch_tpu._reports").attr(compiled ? "compiled" : "warn")(report.text);
}

void handle_signals() {
  const py::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void register_backend(std::map<std::string, std::string> plugins,
                      std::vector<std::string> pallas_command,
                      std::vector<std::string> pallas_files) {
  const auto carry = [](const ir::Collective& collective, ir::DType dtype,
                        std::span<const std::byte> operand, std::span<std::byte> result) {
    Runtime::get().groups.find(collective.group)->carry(collective, dtype, operand, result);
  };
  Runtime::get().platforms.install({std::move(plugins),
                                    cpu_kernels::handlers(carry, device::call_lapack),
                                    {std::move(pallas_command), std::move(pallas_files)}});
  Runtime::get().diagnostics.reports.set_listener(tell_python);
  runtime::identify_recorders_with(device::identify_recorder);
  host::set_signal_handler(handle_signals);
  device::register_backend();
}

// No read is left to raise these.
void print_unreported_errors() {
  const auto print = [](const std::exception& error) {
    std::fprintf(stderr,
                 "torch_tpu: this error was never raised, as nothing was read after it: %s\n",
                 error.what());
  };
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (const std::exception& error) {
      print(error);
    }
  };
  Runtime& runtime = Runtime::get();
  for (int device = 0; device < device::device_count(); ++device) {
    if (!host::was_ever_interrupted()) attempt([&] { runtime::cut_checks(device); });
    attempt([&] { runtime.device(device).queue.drain(); });
    runtime.device(device).launcher.await();
  }
  attempt([&] { std::ranges::for_each(runtime.errors.take_unreported(), print); });
}

// XLA's threads must be idle before the C++ runtime is torn down under them. Work that the user
// interrupted is not waited for: the process then leaves once Python has, and tears nothing down.
void shut_down() {
  Runtime::get().diagnostics.reports.set_listener(nullptr);
  if (!Runtime::get().started() || Runtime::get().in_bad_fork()) return;
  device::wait_for_autograd_threads();
  bool is_running = false;
  for (int device = 0; device < device::device_count(); ++device) {
    const runtime::LaunchPtr newest = Runtime::get().device(device).queue.newest();
    is_running = is_running || (host::was_ever_interrupted() && newest && !newest->finished());
  }
  if (!is_running) print_unreported_errors();
  const auto leave = [](int status, void* /*unused*/) {
    std::fflush(nullptr);
    std::_Exit(status);
  };
  if (is_running || host::has_detached_work()) on_exit(leave, nullptr);
}

py::dict metrics() {
  py::dict counters;
#define TPU_COUNTER(name) counters[#name] = Runtime::get().diagnostics.metrics.name.load();
  TPU_FOR_EACH_COUNTER(TPU_COUNTER)
#undef TPU_COUNTER
  counters["compile_seconds"] = Runtime::get().diagnostics.metrics.compile_seconds.load();
  return counters;
}

py::dict block_metrics() {
  const diagnostics::Metrics& all = Runtime::get().diagnostics.metrics;
  return py::dict(py::arg("blocks_compiled") = all.blocks_compiled.load(),
                  py::arg("launches") = all.launches.load());
}

std::string device_kind(c10::DeviceIndex index) {
  Runtime& runtime = Runtime::get();
  return runtime.backend().client.device_kind(runtime.pjrt_device(device::resolve_device(index)));
}

auto device_attributes(c10::DeviceIndex index) {
  Runtime& runtime = Runtime::get();
  return runtime.backend().client.attributes(runtime.pjrt_device(device::resolve_device(index)));
}

void set_padding_mode(int mode) {
  Runtime::get().selector().set_padding_mode(static_cast<programs::PaddingMode>(mode));
}

void forget_programs() {
  if (!Runtime::get().started()) return;
  Runtime::get().selector().clear();
  for (int device = 0; device < device::device_count(); ++device)
    Runtime::get().device(device).cut_policy.forget(runtime::kEverybody);
}

}  // namespace

PYBIND11_MODULE(TPU_MODULE, module) {
  bind_compile(module);
  bind_distributed(module);
  bind_errors(module);
  bind_graphs(module);
  bind_kernels(module);
  bind_memory(module);
  bind_options(module);
  bind_planner(module);
  module.def("cache_bytes", unlocked(settings::cache_bytes));
  module.def("register_backend", register_backend);
  module.def("register_other_layouts", device::register_other_layouts);
  module.def("shut_down", unlocked(shut_down));
  module.def("cache_directory", [] {
    return without_lock([] { return settings::cache_directory().value_or("").string(); });
  });
  module.def("platform", unlocked(+[] { return Runtime::get().platform_name(); }));
  module.def("started", [] { return Runtime::get().started(); });
  module.def("in_bad_fork", [] { return Runtime::get().in_bad_fork(); });
  module.def("device_count", device::device_count);
  module.def("current_device", device::current_device);
  module.def("device_kind", unlocked(device_kind));
  module.def("device_attributes", unlocked(device_attributes));
  module.def("default_generator", [](c10::DeviceIndex index) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(device::default_generator(index)));
  });
  module.def("cut", unlocked(+[] { device::cut_all(runtime::current_recorder()); }));
  module.def("publish_address", [](const py::handle& storage) {
    device::publish_address(torch::createStorage(storage.ptr()));
  });
  module.def("metrics", metrics);
  module.def("block_metrics", block_metrics);
  module.def("eager_mode", [] { return static_cast<int>(Runtime::get().eager_mode()); });
  module.def("set_eager_mode",
             [](int mode) { Runtime::get().set_eager_mode(static_cast<EagerMode>(mode)); });
  module.def("setting_names", settings::names);
  module.def("log_compiles", settings::log_compiles);
  module.def("captures_generate", settings::captures_generate);
  module.def("set_padding_mode", unlocked(set_padding_mode));
  module.def("verify_passes", [] { Runtime::get().diagnostics.verifies_passes = true; });
  module.def("forget_programs", unlocked(forget_programs));
}

}  // namespace tpu::python
