// The CPU plugin under the name in POSE_AS, so that the rewrites of that platform are run.
//
// With POSE_FOLDER, the ranks of a job behave as those of a slice do. No client starts until all
// do, and a message waits for its other end. It does no other collective between processes.
// POSE_BREAK_SUMS plants a fault.
#include <dlfcn.h>
#include <pjrt_c_api.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "pjrt/compile_options.h"
#include "support/text.h"

namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using tpu::str;

const PJRT_Api* real;
PJRT_Client* client;

struct Route {
  int source, target;
};
std::mutex mutex;
std::map<PJRT_LoadedExecutable*, Route> routes;

#define REAL(Name, ...)                                                                  \
  [&] {                                                                                  \
    PJRT_##Name##_Args call{.struct_size = PJRT_##Name##_Args_STRUCT_SIZE, __VA_ARGS__}; \
    real->PJRT_##Name(&call);                                                            \
    return call;                                                                         \
  }()

std::string setting(const char* name, const char* by_default = "") {
  const char* value = std::getenv(name);
  return value != nullptr ? value : by_default;
}

int own_rank() { return std::stoi(setting("RANK", "0")); }

PJRT_Error* start(PJRT_Client_Create_Args* args) {
  if (const fs::path folder = setting("POSE_FOLDER"); !folder.empty()) {
    std::ofstream(folder / str("started-", own_rank())).put('1');
    for (int rank = 0; rank < std::stoi(setting("WORLD_SIZE", "1")); ++rank) {
      while (!fs::exists(folder / str("started-", rank))) std::this_thread::sleep_for(10ms);
    }
  }
  PJRT_Error* outcome = real->PJRT_Client_Create(args);
  client = args->client;
  return outcome;
}

PJRT_Error* compile_text(PJRT_Client_Compile_Args* args, std::string text,
                         const std::string& options) {
  PJRT_Program program = *args->program;
  program.code = text.data();
  program.code_size = text.size();
  PJRT_Client_Compile_Args changed = *args;
  changed.program = &program;
  changed.compile_options = options.data();
  changed.compile_options_size = options.size();
  PJRT_Error* outcome = real->PJRT_Client_Compile(&changed);
  args->executable = changed.executable;
  return outcome;
}

// XLA:CPU swallows NaN, fails on small loops, and fuses a read of a buffer into its update. The CPU
// platform guards against these itself, and the others need not.
PJRT_Error* compile_for_the_cpu(PJRT_Client_Compile_Args* args) {
  std::string text(args->program->code, args->program->code_size);
  if (!setting("POSE_BREAK_SUMS").empty()) {
    constexpr std::string_view kSum = "stablehlo.add";
    for (size_t at = 0; (at = text.find(kSum, at)) != std::string::npos;)
      text.replace(at, kSum.size(), "stablehlo.maximum");
  }
  const bool has_update = text.find("dynamic_update_slice") != std::string::npos;
  const std::string options = tpu::pjrt::compile_options(
      {{"xla_allow_excess_precision", false},
       {"xla_cpu_enable_fast_min_max", false},
       {"xla_disable_hlo_passes", str("small-while-loop-hoisting", has_update ? ",fusion" : "")}});
  return compile_text(args, std::move(text), options);
}

// A message becomes a program that gives its operand, which `execute` replaces.
PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  const std::string_view text(args->program->code, args->program->code_size);
  if (text.find("collective_permute") == std::string_view::npos) return compile_for_the_cpu(args);
  const size_t first = text.find("tensor<");
  const std::string_view type = text.substr(first, text.find('>', first) + 1 - first);
  std::string identity =
      str("module { func.func @main(%x: ", type, ") -> ", type, " { return %x : ", type, " } }");
  // The ids of its two devices end the device assignment.
  const std::string_view given(args->compile_options, args->compile_options_size);
  const size_t ids = given.find("\x1a\x04\x0a\x02") + 4;

  if (PJRT_Error* error = compile_text(args, std::move(identity), tpu::pjrt::compile_options({})))
    return error;
  const std::scoped_lock lock(mutex);
  routes[args->executable] = {given[ids], given[ids + 1]};
  return nullptr;
}

PJRT_Error* destroy_program(PJRT_LoadedExecutable_Destroy_Args* args) {
  const std::scoped_lock lock(mutex);
  routes.erase(args->executable);
  return real->PJRT_LoadedExecutable_Destroy(args);
}

// Opening a named pipe waits for its other end. Each message of a route has its own.
PJRT_Buffer* carry(Route route, PJRT_Buffer* operand, PJRT_Device* device) {
  static std::map<std::pair<int, int>, int> counts;
  const fs::path pipe =
      fs::path(setting("POSE_FOLDER")) /
      str("message-", route.source, '-', route.target, '-', counts[{route.source, route.target}]++);
  mkfifo(pipe.c_str(), S_IRUSR | S_IWUSR);
  std::vector<char> bytes(
      REAL(Buffer_OnDeviceSizeInBytes, .buffer = operand).on_device_size_in_bytes);
  if (route.source == own_rank()) {
    PJRT_Event* copied =
        REAL(Buffer_ToHostBuffer, .src = operand, .dst = bytes.data(), .dst_size = bytes.size())
            .event;
    REAL(Event_Await, .event = copied);
    REAL(Event_Destroy, .event = copied);
    std::ofstream(pipe).write(bytes.data(), std::ssize(bytes));
  } else {
    std::ifstream(pipe).read(bytes.data(), std::ssize(bytes));
  }
  const auto shape = REAL(Buffer_Dimensions, .buffer = operand);
  const PJRT_Buffer_Type type = REAL(Buffer_ElementType, .buffer = operand).type;
  const auto upload =
      REAL(Client_BufferFromHostBuffer, .client = client, .data = bytes.data(), .type = type,
           .dims = shape.dims, .num_dims = shape.num_dims, .device = device);
  REAL(Event_Destroy, .event = upload.done_with_host_buffer);
  return upload.buffer;
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  std::unique_lock lock(mutex);
  const auto route = routes.find(args->executable);
  if (route == routes.end()) {
    lock.unlock();
    return real->PJRT_LoadedExecutable_Execute(args);
  }
  PJRT_Buffer* const arrived =
      carry(route->second, args->argument_lists[0][0], args->execute_device);
  PJRT_Buffer* const* arguments = &arrived;
  PJRT_LoadedExecutable_Execute_Args changed = *args;
  changed.argument_lists = &arguments;
  PJRT_Error* outcome = real->PJRT_LoadedExecutable_Execute(&changed);
  REAL(Buffer_Destroy, .buffer = arrived);
  return outcome;
}

PJRT_Api make_api() {
  real =
      reinterpret_cast<const PJRT_Api* (*)()>(dlsym(dlopen(CPU_PLUGIN, RTLD_NOW), "GetPjrtApi"))();
  PJRT_Api api = *real;
  api.PJRT_Client_PlatformName = [](PJRT_Client_PlatformName_Args* args) -> PJRT_Error* {
    static const std::string name = setting("POSE_AS", "tpu");
    args->platform_name = name.data();
    args->platform_name_size = name.size();
    return nullptr;
  };
  api.PJRT_DeviceDescription_Id = [](PJRT_DeviceDescription_Id_Args* args) -> PJRT_Error* {
    args->id = own_rank();
    return nullptr;
  };
  api.PJRT_Client_Create = start;
  api.PJRT_Client_Compile = compile;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_LoadedExecutable_Destroy = destroy_program;
  return api;
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = make_api();
  return &api;
}
