// The CPU plugin, made as strict as a TPU. It has no host pointers and no host kernels, its work
// completes late, its memory is limited, and it fails when `strict_fail` asks it to.
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "profiler_extension.h"

namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

const PJRT_Api* real;

struct Failure {
  PJRT_Error_Code code;
  std::string message;
};

// What is still to happen once an event of the real plugin is over.
struct Lateness {
  Clock::time_point due = Clock::now() + 3ms;
  bool fails = false;
  std::vector<char> staged;
  char* destination = nullptr;
  std::once_flag delivered;
};

struct Held {
  int64_t bytes;
  bool is_spoiled;
};

struct State {
  std::recursive_mutex mutex;
  std::set<const void*> failures;
  std::map<PJRT_Event*, std::shared_ptr<Lateness>> events;
  std::map<PJRT_Buffer*, Held> buffers;
  std::map<std::string, int> to_fail;
  int to_spare = 0;
  int64_t limit = int64_t{1} << 30;
};
State& state = *new State;

#define REAL(Name, ...)                                                            \
  [&] {                                                                            \
    PJRT_##Name##_Args call{PJRT_##Name##_Args_STRUCT_SIZE, nullptr, __VA_ARGS__}; \
    real->PJRT_##Name(&call);                                                      \
    return call;                                                                   \
  }()

PJRT_Error* error(std::string message, PJRT_Error_Code code = PJRT_Error_Code_INTERNAL) {
  auto* failure = new Failure{code, std::move(message)};
  const std::scoped_lock lock(state.mutex);
  state.failures.insert(failure);
  return reinterpret_cast<PJRT_Error*>(failure);
}

const Failure* ours(const PJRT_Error* error) {
  const std::scoped_lock lock(state.mutex);
  return state.failures.contains(error) ? reinterpret_cast<const Failure*>(error) : nullptr;
}

void describe_error(PJRT_Error_Message_Args* args) {
  const Failure* failure = ours(args->error);
  if (failure == nullptr) return real->PJRT_Error_Message(args);
  args->message = failure->message.data();
  args->message_size = failure->message.size();
}

PJRT_Error* classify_error(PJRT_Error_GetCode_Args* args) {
  if (ours(args->error) == nullptr) return real->PJRT_Error_GetCode(args);
  args->code = ours(args->error)->code;
  return nullptr;
}

void destroy_error(PJRT_Error_Destroy_Args* args) {
  const std::scoped_lock lock(state.mutex);
  const Failure* failure = ours(args->error);
  if (failure == nullptr) return real->PJRT_Error_Destroy(args);
  state.failures.erase(failure);
  delete failure;
}

bool should_fail(const char* step) {
  const std::scoped_lock lock(state.mutex);
  if (state.to_fail[step] == 0 || state.to_spare-- > 0) return false;
  --state.to_fail[step];
  return true;
}

// Events.

std::shared_ptr<Lateness> lateness_of(PJRT_Event* event) {
  const std::scoped_lock lock(state.mutex);
  const auto found = state.events.find(event);
  return found == state.events.end() ? nullptr : found->second;
}

PJRT_Error* complete(Lateness& late, PJRT_Error* outcome) {
  std::this_thread::sleep_until(late.due);
  std::call_once(late.delivered, [&] { std::ranges::copy(late.staged, late.destination); });
  return outcome == nullptr && late.fails ? error("the program failed on the device") : outcome;
}

PJRT_Error* await(PJRT_Event_Await_Args* args) {
  PJRT_Error* outcome = real->PJRT_Event_Await(args);
  const auto late = lateness_of(args->event);
  return late ? complete(*late, outcome) : outcome;
}

PJRT_Error* is_ready(PJRT_Event_IsReady_Args* args) {
  PJRT_Error* outcome = real->PJRT_Event_IsReady(args);
  if (const auto late = lateness_of(args->event)) args->is_ready &= Clock::now() >= late->due;
  return outcome;
}

PJRT_Error* on_ready(PJRT_Event_OnReady_Args* args) {
  struct Waiter {
    PJRT_Event_OnReady_Args args;
    std::shared_ptr<Lateness> late;
  };
  const auto late = lateness_of(args->event);
  if (!late) return real->PJRT_Event_OnReady(args);
  const auto wake = [](PJRT_Error* outcome, void* argument) {
    std::thread([outcome, waiter = std::unique_ptr<Waiter>(static_cast<Waiter*>(argument))] {
      waiter->args.callback(complete(*waiter->late, outcome), waiter->args.user_arg);
    }).detach();
  };
  REAL(Event_OnReady, args->event, wake, new Waiter{*args, late});
  return nullptr;
}

PJRT_Error* destroy_event(PJRT_Event_Destroy_Args* args) {
  const std::scoped_lock lock(state.mutex);
  state.events.erase(args->event);
  return real->PJRT_Event_Destroy(args);
}

// Buffers.

int64_t bytes_in_use() {
  int64_t total = 0;
  for (const auto& [buffer, held] : state.buffers) total += held.bytes;
  return total;
}

PJRT_Error* exhausted() {
  return error("the device has no room for this", PJRT_Error_Code_RESOURCE_EXHAUSTED);
}

void hold(PJRT_Buffer* buffer, bool is_spoiled) {
  const auto bytes = REAL(Buffer_OnDeviceSizeInBytes, buffer).on_device_size_in_bytes;
  state.buffers[buffer] = {static_cast<int64_t>(bytes), is_spoiled};
}

PJRT_Error* destroy_buffer(PJRT_Buffer_Destroy_Args* args) {
  const std::scoped_lock lock(state.mutex);
  state.buffers.erase(args->buffer);
  return real->PJRT_Buffer_Destroy(args);
}

PJRT_Error* upload(PJRT_Client_BufferFromHostBuffer_Args* args) {
  if (args->host_buffer_semantics > PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes)
    return error("the device cannot share the host's memory");
  if (PJRT_Error* outcome = real->PJRT_Client_BufferFromHostBuffer(args)) return outcome;
  const std::scoped_lock lock(state.mutex);
  hold(args->buffer, false);
  if (bytes_in_use() <= state.limit) return nullptr;
  state.buffers.erase(args->buffer);
  REAL(Buffer_Destroy, args->buffer);
  REAL(Event_Destroy, args->done_with_host_buffer);
  return exhausted();
}

// Until the copy is complete, its destination holds rubbish.
PJRT_Error* download(PJRT_Buffer_ToHostBuffer_Args* args) {
  const auto late = std::make_shared<Lateness>();
  late->staged.resize(args->dst_size);
  late->destination = static_cast<char*>(std::exchange(args->dst, late->staged.data()));
  std::fill_n(late->destination, args->dst_size, '\x55');
  if (PJRT_Error* outcome = real->PJRT_Buffer_ToHostBuffer(args)) return outcome;
  const std::scoped_lock lock(state.mutex);
  late->fails = state.buffers[args->src].is_spoiled;
  state.events[args->event] = late;
  return nullptr;
}

PJRT_Error* memory_stats(PJRT_Device_MemoryStats_Args* args) {
  const std::scoped_lock lock(state.mutex);
  args->bytes_in_use = bytes_in_use() + (should_fail("pad") ? 1 << 20 : 0);
  args->bytes_limit = state.limit;
  args->bytes_limit_is_set = true;
  return nullptr;
}

// Programs.

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  if (should_fail("stall")) std::this_thread::sleep_for(1h);
  if (should_fail("fit"))
    return error("ran out of memory in hbm", PJRT_Error_Code_RESOURCE_EXHAUSTED);
  return should_fail("compile") ? error("the compiler failed") : real->PJRT_Client_Compile(args);
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  if (should_fail("launch")) return error("the launch failed");
  PJRT_Executable* program = REAL(LoadedExecutable_GetExecutable, args->executable).executable;
  const auto memory = REAL(Executable_GetCompiledMemoryStats, program);
  const size_t outputs = REAL(Executable_NumOutputs, program).num_outputs;
  REAL(Executable_Destroy, program);

  const std::scoped_lock lock(state.mutex);
  const int64_t needed =
      memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes;
  if (bytes_in_use() + needed > state.limit) return exhausted();
  if (PJRT_Error* outcome = real->PJRT_LoadedExecutable_Execute(args)) return outcome;
  const auto late = std::make_shared<Lateness>();
  late->fails = should_fail("execution");
  if (should_fail("hang")) late->due += 1h;
  for (PJRT_Buffer* input : std::span(args->argument_lists[0], args->num_args)) {
    late->fails |= state.buffers[input].is_spoiled;
    if (REAL(Buffer_IsDeleted, input).is_deleted) state.buffers[input].bytes = 0;
  }
  for (PJRT_Buffer* output : std::span(args->output_lists[0], outputs)) hold(output, late->fails);
  state.events[args->device_complete_events[0]] = late;
  return nullptr;
}

PJRT_Api make_api() {
  real =
      reinterpret_cast<const PJRT_Api* (*)()>(dlsym(dlopen(CPU_PLUGIN, RTLD_NOW), "GetPjrtApi"))();
  PJRT_Api api = *real;
  api.extension_start = profiler_extension();
  api.PJRT_Buffer_UnsafePointer = nullptr;
  api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer = nullptr;
  api.PJRT_Client_CreateViewOfDeviceBuffer = nullptr;
  api.PJRT_Error_Message = describe_error;
  api.PJRT_Error_GetCode = classify_error;
  api.PJRT_Error_Destroy = destroy_error;
  api.PJRT_Event_Await = await;
  api.PJRT_Event_IsReady = is_ready;
  api.PJRT_Event_OnReady = on_ready;
  api.PJRT_Event_Destroy = destroy_event;
  api.PJRT_Buffer_Destroy = destroy_buffer;
  api.PJRT_Buffer_ToHostBuffer = download;
  api.PJRT_Client_BufferFromHostBuffer = upload;
  api.PJRT_Device_MemoryStats = memory_stats;
  api.PJRT_Client_Compile = compile;
  api.PJRT_LoadedExecutable_Execute = execute;
  return api;
}

}  // namespace

extern "C" {

const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = make_api();
  return &api;
}

// The next `times` of a step go wrong: a "compile", a "launch" or an "execution" fails, and a
// compile's "stall" or an execution's "hang" takes an hour.
void strict_fail(const char* step, int times) {
  const std::scoped_lock lock(state.mutex);
  state.to_fail[step] = times;
}

// But first, this many of them go right.
void strict_spare(int times) {
  const std::scoped_lock lock(state.mutex);
  state.to_spare = times;
}

int strict_failures_left() {
  const std::scoped_lock lock(state.mutex);
  int total = 0;
  for (const auto& [step, times] : state.to_fail) total += times;
  return total;
}

void strict_limit_memory(int megabytes) {
  const std::scoped_lock lock(state.mutex);
  state.limit = int64_t{megabytes} << 20;
}
}
