// A plugin that poses as the platform in REPLAY_PLATFORM, and writes down what it is asked to run.
// It compiles nothing, and every result is zeros. See tests/replay.
#include <pjrt_c_api.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "support/text.h"

struct PJRT_Buffer {
  int64_t number;
};

struct PJRT_LoadedExecutable {
  std::string text, options;
  int64_t results;
};

namespace {

using tpu::str;

// Buffers and programs are numbered anew in each log, so that a difference stays in its own.
struct Journal {
  std::ofstream file;
  int64_t buffers = 0, program_count = 0;
  std::map<const PJRT_LoadedExecutable*, int64_t> programs;
};
std::mutex mutex;
Journal journal;

std::string setting(const char* name, const char* by_default) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : by_default;
}

// The options are a protobuf message, of which the flags can be read as they are.
std::string printable(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes)
    text += byte > ' ' && byte < 127 ? str(byte) : str('<', static_cast<uint8_t>(byte) + 0, '>');
  return text;
}

int64_t count_results(std::string_view text) {
  const size_t first = text.find(") -> (");
  const std::string_view types = text.substr(first, text.find('\n', first) - first);
  return std::ranges::count(types, ',') + 1;
}

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  const std::string text(args->program->code, args->program->code_size);
  args->executable = new PJRT_LoadedExecutable{
      text, printable({args->compile_options, args->compile_options_size}), count_results(text)};
  return nullptr;
}

PJRT_Error* destroy_program(PJRT_LoadedExecutable_Destroy_Args* args) {
  const std::scoped_lock lock(mutex);
  journal.programs.erase(args->executable);
  delete args->executable;
  return nullptr;
}

// All work is over at once, so one event serves.
PJRT_Event* finished() { return reinterpret_cast<PJRT_Event*>(&journal); }

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  const std::scoped_lock lock(mutex);
  const PJRT_LoadedExecutable& program = *args->executable;
  std::vector<int64_t> arguments;
  for (const PJRT_Buffer* buffer : std::span(args->argument_lists[0], args->num_args))
    arguments.push_back(buffer->number);
  for (PJRT_Buffer*& output : std::span(args->output_lists[0], program.results))
    output = new PJRT_Buffer{journal.buffers++};
  args->device_complete_events[0] = finished();
  if (!journal.file.is_open()) return nullptr;

  const auto [entry, added] = journal.programs.try_emplace(&program, journal.program_count);
  if (added)
    journal.file << str("program ", journal.program_count++, ' ', program.options, '\n',
                        program.text);
  const std::span kept(args->options->non_donatable_input_indices,
                       args->options->num_non_donatable_input_indices);
  journal.file << str("launch ", entry->second, " on ", arguments, " keeping ", kept, '\n');
  return nullptr;
}

PJRT_Error* upload(PJRT_Client_BufferFromHostBuffer_Args* args) {
  const std::scoped_lock lock(mutex);
  args->buffer = new PJRT_Buffer{journal.buffers++};
  args->done_with_host_buffer = nullptr;
  const std::span shape(args->dims, args->num_dims);
  if (!journal.file.is_open()) return nullptr;
  journal.file << str("upload ", args->buffer->number, ' ', shape);
  // The scalars of a program come as a vector of words.
  if (args->type == PJRT_Buffer_Type_U32 && shape.size() == 1)
    journal.file << str(" = ", std::span(static_cast<const uint32_t*>(args->data), shape[0]));
  journal.file << '\n';
  return nullptr;
}

PJRT_Extension_Base* kernel_extension() {
  static struct {
    PJRT_Extension_Base base{.struct_size = 64, .type = PJRT_Extension_Type_FFI};
    void *register_type = nullptr, *add_user_data = nullptr;
    PJRT_Error* (*register_handler)(void*) = [](void*) -> PJRT_Error* { return nullptr; };
  } extension;
  return &extension.base;
}

// Defines a function of the C API that cannot fail.
#define ANSWER(Name, ...)                                                          \
  api.PJRT_##Name = []([[maybe_unused]] PJRT_##Name##_Args* args) -> PJRT_Error* { \
    __VA_ARGS__;                                                                   \
    return nullptr;                                                                \
  }

PJRT_Api make_api() {
  static const std::string platform = setting("REPLAY_PLATFORM", "cpu");
  static auto* const device = reinterpret_cast<PJRT_Device*>(&journal);
  PJRT_Api api{.struct_size = PJRT_Api_STRUCT_SIZE,
               .extension_start = kernel_extension(),
               .pjrt_api_version = {.major_version = PJRT_API_MAJOR}};
  ANSWER(Plugin_Initialize, );
  ANSWER(Client_Create, );
  ANSWER(Client_AddressableDevices, args->addressable_devices = &device,
         args->num_addressable_devices = 1);
  ANSWER(Client_PlatformName, args->platform_name = platform.data(),
         args->platform_name_size = platform.size());
  ANSWER(Client_PlatformVersion, args->platform_version = "");
  ANSWER(Device_GetDescription, );
  ANSWER(DeviceDescription_Kind, args->device_kind = "");
  ANSWER(DeviceDescription_Id, args->id = std::stoi(setting("RANK", "0")));
  ANSWER(Event_IsReady, args->is_ready = true);
  ANSWER(Event_Await, );
  ANSWER(Event_OnReady, args->callback(nullptr, args->user_arg));
  ANSWER(Event_Destroy, );
  ANSWER(Buffer_Destroy, delete args->buffer);
  ANSWER(Buffer_ReadyEvent, args->event = finished());
  ANSWER(Buffer_ToHostBuffer, std::fill_n(static_cast<char*>(args->dst), args->dst_size, 0),
         args->event = finished());
  api.PJRT_Client_BufferFromHostBuffer = upload;
  api.PJRT_Client_Compile = compile;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_LoadedExecutable_Destroy = destroy_program;
  return api;
}

}  // namespace

extern "C" {

const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = make_api();
  return &api;
}

// Ends the current log, and begins one at `path` unless that is null.
void replay_log_to(const char* path) {
  const std::scoped_lock lock(mutex);
  journal = {};
  if (path != nullptr) journal.file.open(path);
}
}
