#include "pjrt/profiler.h"

#include "pjrt/protobuf.h"
#include "support/error.h"

// No wheel ships the headers of the profiler extension, so its layout is declared here.
namespace tpu::pjrt {
namespace {

struct ErrorArgs {
  size_t size = sizeof(ErrorArgs);
  void* reserved = nullptr;
  void* error;
  const char* message;
  size_t message_size;
};

struct CreateArgs {
  size_t size = sizeof(CreateArgs);
  const char* options;
  size_t options_size;
  void* session;
};

struct SessionArgs {
  size_t size = sizeof(SessionArgs);
  void* session;
};

struct CollectArgs {
  size_t size = sizeof(CollectArgs);
  void* session;
  char* buffer;
  size_t buffer_size;
};

struct Extension {
  PJRT_Extension_Base base;
  const Profiler::Api* api;
};

}  // namespace

struct Profiler::Api {
  size_t size;
  void* reserved;
  void (*destroy_error)(ErrorArgs*);
  void (*describe_error)(ErrorArgs*);
  void* classify_error;
  void* (*create)(CreateArgs*);
  void* (*destroy)(SessionArgs*);
  void* (*start)(SessionArgs*);
  void* (*stop)(SessionArgs*);
  void* (*collect)(CollectArgs*);

  template <class Args>
  Args call(void* (*function)(Args*), Args args) const {
    ErrorArgs failure{.error = function(&args)};
    if (failure.error == nullptr) return args;
    describe_error(&failure);
    const std::string message(failure.message, failure.message_size);
    destroy_error(&failure);
    fail("the plugin's profiler failed: ", message);
  }
};

std::string Profiler::options(int host_level, int device_level, int python_level,
                              const Options& advanced) {
  constexpr int kHost = 2, kDevice = 3, kPython = 4, kVersion = 5, kPrograms = 7, kAdvanced = 12;
  std::string out = number_field(kHost, host_level) + number_field(kDevice, device_level) +
                    number_field(kPython, python_level) + number_field(kVersion, 1) +
                    number_field(kPrograms, 1);
  for (const Option& option : advanced) out += option_field(kAdvanced, option);
  return out;
}

std::unique_ptr<Profiler> Profiler::start(const Plugin& plugin, const std::string& options) {
  const auto* extension = reinterpret_cast<const Extension*>(
      plugin.find_extension(PJRT_Extension_Type_Profiler, sizeof(Extension)));
  if (extension == nullptr || extension->api == nullptr) return nullptr;
  auto profiler = std::make_unique<Profiler>(*extension->api, options);
  profiler->api_.call(profiler->api_.start, {.session = profiler->session_});
  return profiler;
}

Profiler::Profiler(const Api& api, const std::string& options)
    : api_(api),
      session_(api.call(api.create, {.options = options.data(), .options_size = options.size()})
                   .session) {}

Profiler::~Profiler() {
  SessionArgs args{.session = session_};
  if (ErrorArgs failure{.error = api_.destroy(&args)}; failure.error != nullptr)
    api_.destroy_error(&failure);
}

std::string Profiler::finish() {
  api_.call(api_.stop, {.session = session_});
  CollectArgs found = api_.call(api_.collect, {.session = session_});
  // XLA's plugins hand out their own buffer. The interface also allows asking for ours.
  std::string trace(found.buffer_size, '\0');
  if (found.buffer == nullptr) {
    found.buffer = trace.data();
    found = api_.call(api_.collect, found);
  }
  return {found.buffer, found.buffer_size};
}

}  // namespace tpu::pjrt
