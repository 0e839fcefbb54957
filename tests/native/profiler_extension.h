// A profiler for the strict plugin, whose trace tells how it was called.
#pragma once

#include <pjrt_c_api.h>

#include <array>
#include <string>

inline PJRT_Extension_Base* profiler_extension() {
  struct Collect {
    size_t size;
    void* session;
    const char* buffer;
    size_t buffer_size;
  };
  struct Create {
    size_t size;
    const char* options;
    size_t options_size;
  };
  using Step = void* (*)(void*);
  struct Api {
    size_t size = sizeof(Api);
    std::array<void*, 4> for_errors{};
    Step create, destroy, start, stop;
    void* (*collect)(Collect*);
  };
  static std::string trace;
  static const Api api{
      .create = [](void* args) -> void* {
        const auto* given = static_cast<Create*>(args);
        trace = std::string(given->options, given->options_size) + " create";
        return nullptr;
      },
      .destroy = [](void*) -> void* { return nullptr; },
      .start = [](void*) -> void* { return trace += " start", nullptr; },
      .stop = [](void*) -> void* { return trace += " stop", nullptr; },
      .collect = [](Collect* args) -> void* {
        args->buffer = trace.data();
        args->buffer_size = trace.size();
        return nullptr;
      },
  };
  static struct {
    PJRT_Extension_Base base;
    const Api* api;
  } extension{{sizeof extension, PJRT_Extension_Type_Profiler, nullptr}, &api};
  return &extension.base;
}
