// The CPU plugin, with a profiler extension whose trace tells how it was called.
#include <dlfcn.h>
#include <pjrt_c_api.h>
#include <string.h>

typedef struct { size_t size; void* session; const char* buffer; size_t buffer_size; } Collect;

static char trace[64];
static void* create(void* args) { strcpy(trace, "create"); return 0; }
static void* destroy(void* args) { return 0; }
static void* start(void* args) { strcat(trace, " start"); return 0; }
static void* stop(void* args) { strcat(trace, " stop"); return 0; }
static void* collect(Collect* args) { args->buffer = trace; args->buffer_size = strlen(trace); return 0; }

static void* profiler[] = {(void*)80, 0, 0, 0, 0, create, destroy, start, stop, collect};
static struct { PJRT_Extension_Base base; void* api; } extension;
static PJRT_Api api;

const PJRT_Api* GetPjrtApi(void) {
  const PJRT_Api* (*real)(void) = dlsym(dlopen(CPU_PLUGIN, RTLD_NOW), "GetPjrtApi");
  api = *real();
  extension.base = (PJRT_Extension_Base){sizeof extension, PJRT_Extension_Type_Profiler, api.extension_start};
  extension.api = profiler;
  api.extension_start = &extension.base;
  return &api;
}
