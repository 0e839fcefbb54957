#include "pjrt/client.h"

#include <atomic>
#include <memory>
#include <numeric>

#include "support/error.h"

namespace tpu::pjrt {
namespace {

PJRT_Program mlir_program(std::string& text) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = text.data(),
          .code_size = text.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

PJRT_TopologyDescription* create_topology(const Plugin& plugin, std::string_view name,
                                          const Options& options) {
  const auto values = named_values(options);
  return PJRT_CALL(plugin, TopologyDescription_Create, .topology_name = name.data(),
                   .topology_name_size = name.size(), .create_options = values.data(),
                   .num_options = values.size())
      .topology;
}

}  // namespace

bool Event::ready() const { return PJRT_CALL(plugin(), Event_IsReady, .event = get()).is_ready; }

void Event::wait() const { PJRT_CALL(plugin(), Event_Await, .event = get()); }

void Event::on_ready(std::function<void()> callback) const {
  struct Waiter {
    const Plugin& plugin;
    std::function<void()> callback;
    // The plugin orders the handover too, but ThreadSanitizer cannot see inside it.
    std::atomic<bool> published{false};
  };
  const auto wake = [](PJRT_Error* error, void* argument) {
    const std::unique_ptr<Waiter> waiter(static_cast<Waiter*>(argument));
    waiter->published.wait(false);
    waiter->plugin.discard(error);
    waiter->callback();
  };
  auto* waiter = new Waiter{plugin(), std::move(callback)};
  waiter->published = true;
  PJRT_CALL(plugin(), Event_OnReady, .event = get(), .callback = wake, .user_arg = waiter);
}

Event Buffer::to_host(std::span<std::byte> destination, int64_t rank) const {
  // Without a layout, a TPU would hand back whichever order it keeps the buffer in.
  std::vector<int64_t> minor_to_major(rank);
  std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
  PJRT_Buffer_MemoryLayout layout{
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major.data(),
                .minor_to_major_size = minor_to_major.size()},
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  return {plugin(), PJRT_CALL(plugin(), Buffer_ToHostBuffer, .src = get(), .host_layout = &layout,
                              .dst = destination.data(), .dst_size = destination.size())
                        .event};
}

Event Buffer::ready() const {
  return {plugin(), PJRT_CALL(plugin(), Buffer_ReadyEvent, .buffer = get()).event};
}

Buffer Buffer::to_device(PJRT_Device* device) const {
  return {
      plugin(),
      PJRT_CALL(plugin(), Buffer_CopyToDevice, .buffer = get(), .dst_device = device).dst_buffer};
}

Execution Executable::execute(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                              size_t output_count, std::span<const int64_t> kept,
                              int launch_id) const {
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .launch_id = launch_id,
                              .non_donatable_input_indices = kept.data(),
                              .num_non_donatable_input_indices = kept.size()};
  std::vector<PJRT_Buffer*> outputs(output_count);
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** output_list = outputs.data();
  PJRT_Event* done = nullptr;
  PJRT_CALL(plugin(), LoadedExecutable_Execute, .executable = get(), .options = &options,
            .argument_lists = &argument_list, .num_devices = 1, .num_args = arguments.size(),
            .output_lists = &output_list, .device_complete_events = &done,
            .execute_device = device);

  Execution execution{.done = Event(plugin(), done)};
  execution.outputs.reserve(output_count);
  for (PJRT_Buffer* output : outputs) execution.outputs.emplace_back(plugin(), output);
  return execution;
}

Handle<PJRT_Executable> Executable::unloaded() const {
  return {
      plugin(),
      PJRT_CALL(plugin(), LoadedExecutable_GetExecutable, .loaded_executable = get()).executable};
}

std::string Executable::serialize() const {
  const auto result = PJRT_CALL(plugin(), Executable_Serialize, .executable = unloaded().get());
  std::string bytes(result.serialized_bytes, result.serialized_bytes_size);
  result.serialized_executable_deleter(result.serialized_executable);
  return bytes;
}

int64_t Executable::temporary_bytes() const {
  try {
    return PJRT_CALL(plugin(), Executable_GetCompiledMemoryStats, .executable = unloaded().get())
        .temp_size_in_bytes;
  } catch (const Error&) {
    return 0;
  }
}

Client::Client(const Plugin& plugin, const Options& options) : plugin_(plugin) {
  const auto values = named_values(options);
  client_ = PJRT_CALL(plugin_, Client_Create, .create_options = values.data(),
                      .num_options = values.size())
                .client;
  const auto found = PJRT_CALL(plugin_, Client_AddressableDevices, .client = client_);
  devices_.assign(found.addressable_devices,
                  found.addressable_devices + found.num_addressable_devices);
}

std::string Client::platform_name() const {
  const auto result = PJRT_CALL(plugin_, Client_PlatformName, .client = client_);
  return {result.platform_name, result.platform_name_size};
}

std::string Client::platform_version() const {
  const auto result = PJRT_CALL(plugin_, Client_PlatformVersion, .client = client_);
  return {result.platform_version, result.platform_version_size};
}

std::string Client::device_kind(PJRT_Device* device) const {
  auto* description =
      PJRT_CALL(plugin_, Device_GetDescription, .device = device).device_description;
  const auto result = PJRT_CALL(plugin_, DeviceDescription_Kind, .device_description = description);
  return {result.device_kind, result.device_kind_size};
}

int64_t Client::device_id(PJRT_Device* device) const {
  auto* description =
      PJRT_CALL(plugin_, Device_GetDescription, .device = device).device_description;
  return PJRT_CALL(plugin_, DeviceDescription_Id, .device_description = description).id;
}

std::map<std::string, std::vector<int64_t>> Client::attributes(PJRT_Device* device) const {
  auto* description =
      PJRT_CALL(plugin_, Device_GetDescription, .device = device).device_description;
  const auto found =
      PJRT_CALL(plugin_, DeviceDescription_Attributes, .device_description = description);
  std::map<std::string, std::vector<int64_t>> numbers;
  for (const PJRT_NamedValue& each : std::span(found.attributes, found.num_attributes)) {
    const std::string name(each.name, each.name_size);
    if (each.type == PJRT_NamedValue_kInt64) numbers[name] = {each.int64_value};
    if (each.type == PJRT_NamedValue_kInt64List)
      numbers[name].assign(each.int64_array_value, each.int64_array_value + each.value_size);
  }
  return numbers;
}

std::optional<Client::Memory> Client::memory(PJRT_Device* device) const {
  try {
    const auto stats = PJRT_CALL(plugin_, Device_MemoryStats, .device = device);
    return stats.bytes_limit_is_set ? std::optional(Memory{stats.bytes_limit, stats.bytes_in_use})
                                    : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // The CPU plugin keeps no statistics.
  }
}

Buffer Client::upload(const void* data, PJRT_Buffer_Type type, std::span<const int64_t> shape,
                      PJRT_Device* device) const {
  const auto result = PJRT_CALL(
      plugin_, Client_BufferFromHostBuffer, .client = client_, .data = data, .type = type,
      .dims = shape.data(), .num_dims = shape.size(),
      .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall, .device = device);
  const Event done_with_host_buffer(plugin_, result.done_with_host_buffer);
  return {plugin_, result.buffer};
}

Executable Client::compile(std::string stablehlo, const std::string& options) const {
  const PJRT_Program program = mlir_program(stablehlo);
  return {plugin_,
          PJRT_CALL(plugin_, Client_Compile, .client = client_, .program = &program,
                    .compile_options = options.data(), .compile_options_size = options.size())
              .executable};
}

Executable Client::deserialize(std::string_view serialized) const {
  return {plugin_, PJRT_CALL(plugin_, Executable_DeserializeAndLoad, .client = client_,
                             .serialized_executable = serialized.data(),
                             .serialized_executable_size = serialized.size())
                       .loaded_executable};
}

Topology::Topology(const Plugin& plugin, std::string_view name, const Options& options)
    : Handle(plugin, create_topology(plugin, name, options)) {}

Statistics Topology::compile(std::string stablehlo, const std::string& options) const {
  const PJRT_Program program = mlir_program(stablehlo);
  const Handle<PJRT_Executable> compiled(
      plugin(), PJRT_CALL(plugin(), Compile, .topology = get(), .program = &program,
                          .compile_options = options.data(), .compile_options_size = options.size())
                    .executable);
  const auto memory =
      PJRT_CALL(plugin(), Executable_GetCompiledMemoryStats, .executable = compiled.get());
  Statistics statistics{memory.argument_size_in_bytes, memory.output_size_in_bytes,
                        memory.alias_size_in_bytes, memory.temp_size_in_bytes,
                        memory.generated_code_size_in_bytes};
  PJRT_Executable_GetCostAnalysis_Args costs{};
  try {
    costs = PJRT_CALL(plugin(), Executable_GetCostAnalysis, .executable = compiled.get());
  } catch (const Error&) {
    return statistics;  // The GPU's plugin counts nothing without a GPU.
  }
  for (const PJRT_NamedValue& cost : std::span(costs.properties, costs.num_properties)) {
    const std::string_view name(cost.name, cost.name_size);
    if (name == "flops") statistics.flops = std::max(cost.float_value, 0.F);
    if (name == "bytes accessed") statistics.accessed_bytes = std::max(cost.float_value, 0.F);
  }
  return statistics;
}

}  // namespace tpu::pjrt
