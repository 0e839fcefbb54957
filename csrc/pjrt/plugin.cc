#include "pjrt/plugin.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "support/error.h"

namespace tpu::pjrt {
namespace {

// No wheel ships the header of the FFI extension, so its layout is declared here.
struct RegisterHandlerArgs {
  size_t struct_size;
  const char* target_name;
  size_t target_name_size;
  void* handler;
  const char* platform_name;
  size_t platform_name_size;
  uint32_t traits;
};

struct FfiExtension {
  PJRT_Extension_Base base;
  void* register_type;
  void* add_user_data;
  PJRT_Error* (*register_handler)(RegisterHandlerArgs*);
};

}  // namespace

std::vector<PJRT_NamedValue> named_values(const Options& options) {
  std::vector<PJRT_NamedValue> values;
  for (const auto& [name, value] : options) {
    PJRT_NamedValue named{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                          .name = name.data(),
                          .name_size = name.size(),
                          .value_size = 1};
    if (const auto* flag = std::get_if<bool>(&value)) {
      named.type = PJRT_NamedValue_kBool;
      named.bool_value = *flag;
    } else if (const auto* number = std::get_if<int64_t>(&value)) {
      named.type = PJRT_NamedValue_kInt64;
      named.int64_value = *number;
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      named.type = PJRT_NamedValue_kString;
      named.string_value = text->data();
      named.value_size = text->size();
    } else {
      const auto& list = std::get<std::vector<int64_t>>(value);
      named.type = PJRT_NamedValue_kInt64List;
      named.int64_array_value = list.data();
      named.value_size = list.size();
    }
    values.push_back(named);
  }
  return values;
}

const Plugin& Plugin::load(const std::string& path) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<const PJRT_Api*, Plugin>;
  const std::scoped_lock lock(mutex);

  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TPU_REQUIRE(library != nullptr, "cannot load the PJRT plugin ", path, ": ", dlerror());
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  TPU_REQUIRE(get_api != nullptr, path, " is not a PJRT plugin: it exports no GetPjrtApi");
  const PJRT_Api* api = get_api();
  TPU_REQUIRE(api != nullptr, "the PJRT plugin ", path, " returned no API");
  if (const auto found = loaded.find(api); found != loaded.end()) return found->second;

  TPU_REQUIRE(api->pjrt_api_version.major_version == PJRT_API_MAJOR, "the PJRT plugin ", path,
              " has major API version ", api->pjrt_api_version.major_version, "; expected ",
              PJRT_API_MAJOR);
  Plugin plugin(path, api);
  PJRT_CALL(plugin, Plugin_Initialize);
  return loaded.emplace(api, std::move(plugin)).first->second;
}

void Plugin::missing(const char* name) const {
  fail("the PJRT plugin ", path_, " does not provide ", name, "; install a newer one");
}

void Plugin::check(const char* name, PJRT_Error* error) const {
  if (error == nullptr) return;
  PJRT_Error_Message_Args message{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE,
                                  .error = error};
  api_->PJRT_Error_Message(&message);
  const std::string text = str(name, ": ", std::string_view(message.message, message.message_size));
  PJRT_Error_GetCode_Args code{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error};
  discard(api_->PJRT_Error_GetCode(&code));
  discard(error);
  // The CPU plugin wraps a failed allocation in an internal error.
  const bool exhausted = code.code == PJRT_Error_Code_RESOURCE_EXHAUSTED ||
                         text.find("Out of memory") != std::string::npos;
  throw Error(exhausted ? ErrorKind::OutOfMemory : ErrorKind::Runtime, text);
}

void Plugin::discard(PJRT_Error* error) const {
  if (error == nullptr) return;
  PJRT_Error_Destroy_Args args{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Destroy(&args);
}

const PJRT_Extension_Base* Plugin::find_extension(PJRT_Extension_Type type, size_t size) const {
  for (auto* extension = api_->extension_start; extension != nullptr; extension = extension->next) {
    if (extension->type == type && extension->struct_size >= size) return extension;
  }
  return nullptr;
}

bool Plugin::register_host_handler(std::string_view name, void* handler) const {
  const auto* ffi = reinterpret_cast<const FfiExtension*>(
      find_extension(PJRT_Extension_Type_FFI, sizeof(FfiExtension)));
  if (ffi == nullptr) return false;
  constexpr std::string_view kPlatform = "Host";
  RegisterHandlerArgs args{.struct_size = offsetof(RegisterHandlerArgs, traits) + sizeof(uint32_t),
                           .target_name = name.data(),
                           .target_name_size = name.size(),
                           .handler = handler,
                           .platform_name = kPlatform.data(),
                           .platform_name_size = kPlatform.size()};
  check("PJRT_FFI_Register_Handler", ffi->register_handler(&args));
  return true;
}

template <class T>
void Handle<T>::destroy() noexcept {
  try {
    if constexpr (std::same_as<T, PJRT_Event>) {
      PJRT_CALL(*plugin_, Event_Destroy, .event = object_);
    } else if constexpr (std::same_as<T, PJRT_Buffer>) {
      PJRT_CALL(*plugin_, Buffer_Destroy, .buffer = object_);
    } else if constexpr (std::same_as<T, PJRT_Executable>) {
      PJRT_CALL(*plugin_, Executable_Destroy, .executable = object_);
    } else if constexpr (std::same_as<T, PJRT_LoadedExecutable>) {
      PJRT_CALL(*plugin_, LoadedExecutable_Destroy, .executable = object_);
    } else {
      PJRT_CALL(*plugin_, TopologyDescription_Destroy, .topology = object_);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a leak beats an abort.
  }
}

template class Handle<PJRT_Event>;
template class Handle<PJRT_Buffer>;
template class Handle<PJRT_Executable>;
template class Handle<PJRT_LoadedExecutable>;
template class Handle<PJRT_TopologyDescription>;

}  // namespace tpu::pjrt
