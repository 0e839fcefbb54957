#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>

#include "pjrt/plugin.h"

namespace tpu::pjrt {

class Event : public Handle<PJRT_Event> {
 public:
  using Handle::Handle;
  bool ready() const;
  // Throws if the work failed.
  void wait() const;
  // `callback` may run at once or on a thread of the plugin, whether or not the work failed.
  void on_ready(std::function<void()> callback) const;
};

class Buffer : public Handle<PJRT_Buffer> {
 public:
  using Handle::Handle;
  // Starts a row-major copy into `destination`, which must outlive the event.
  Event to_host(std::span<std::byte> destination, int64_t rank) const;
  Event ready() const;
  Buffer to_device(PJRT_Device* device) const;
};

struct Execution {
  std::vector<Buffer> outputs;
  Event done;
};

class Executable : public Handle<PJRT_LoadedExecutable> {
 public:
  using Handle::Handle;
  // Arguments listed in `kept` are not donated, whatever the program says. The replicas of one
  // execution share a `launch_id`.
  Execution execute(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                    size_t output_count, std::span<const int64_t> kept, int launch_id = 0) const;
  std::string serialize() const;
  // Scratch memory of one execution, or 0 where the plugin does not say.
  int64_t temporary_bytes() const;

 private:
  Handle<PJRT_Executable> unloaded() const;
};

// Clients live as long as the process: tensors may be destroyed at any point of its exit.
class Client {
 public:
  Client(const Plugin& plugin, const Options& options);

  const Plugin& plugin() const { return plugin_; }
  std::span<PJRT_Device* const> devices() const { return devices_; }
  std::string platform_name() const;
  std::string platform_version() const;
  std::string device_kind(PJRT_Device* device) const;
  // Unique among the devices of all processes.
  int64_t device_id(PJRT_Device* device) const;
  // The whole numbers that the plugin tells of it, such as a chip's `coords`.
  std::map<std::string, std::vector<int64_t>> attributes(PJRT_Device* device) const;
  struct Memory {
    int64_t limit, in_use;
  };
  // Nothing for a device that has no limit of its own.
  std::optional<Memory> memory(PJRT_Device* device) const;

  // `data` is row-major, and may change as soon as this returns.
  Buffer upload(const void* data, PJRT_Buffer_Type type, std::span<const int64_t> shape,
                PJRT_Device* device) const;
  Executable compile(std::string stablehlo, const std::string& options) const;
  Executable deserialize(std::string_view serialized) const;

 private:
  const Plugin& plugin_;
  PJRT_Client* client_;
  std::vector<PJRT_Device*> devices_;
};

// What the compiler says of one execution of a program. Sizes include the padding of layouts.
struct Statistics {
  int64_t argument_bytes, result_bytes, aliased_bytes, temporary_bytes, code_bytes;
  // These count the body of a loop once, and of a Pallas kernel only what it declares.
  double flops, accessed_bytes;
};

// Devices that need not be present: enough to compile for, not to run on.
class Topology : public Handle<PJRT_TopologyDescription> {
 public:
  Topology(const Plugin& plugin, std::string_view name, const Options& options);
  // Throws if the compiler refuses the program.
  Statistics compile(std::string stablehlo, const std::string& options) const;
};

}  // namespace tpu::pjrt
