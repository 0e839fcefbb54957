#pragma once

#include <pjrt_c_api.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "support/locks.h"

namespace tpu::pjrt {

using Option =
    std::pair<std::string, std::variant<bool, int64_t, std::string, std::vector<int64_t>>>;
using Options = std::vector<Option>;

// The result points into `options`.
std::vector<PJRT_NamedValue> named_values(const Options& options);

// A loaded PJRT plugin. Plugins keep threads of their own, so none is ever unloaded.
class Plugin {
 public:
  static const Plugin& load(const std::string& path);

  const std::string& path() const { return path_; }

  // The one gateway to the C API; use it through PJRT_CALL.
  template <class Args>
  Args call(const char* name, PJRT_Error* (*PJRT_Api::*function)(Args*), size_t offset,
            size_t args_size, Args args) const {
    if (offset >= api_->struct_size || api_->*function == nullptr) missing(name);
    assert_unlocked(name);
    args.struct_size = args_size;
    check(name, (api_->*function)(&args));
    return args;
  }

  // Consumes `error`, and throws unless it is null.
  void check(const char* name, PJRT_Error* error) const;
  void discard(PJRT_Error* error) const;

  // Null unless the plugin has it, in a version of at least `size` bytes.
  const PJRT_Extension_Base* find_extension(PJRT_Extension_Type type, size_t size) const;
  // Returns false if the plugin has no foreign function interface.
  bool register_host_handler(std::string_view name, void* handler) const;

 private:
  Plugin(std::string path, const PJRT_Api* api) : path_(std::move(path)), api_(api) {}
  [[noreturn]] void missing(const char* name) const;

  std::string path_;
  const PJRT_Api* api_;
};

// Owns one object of the C API.
template <class T>
class Handle {
 public:
  Handle() = default;
  Handle(const Plugin& plugin, T* object) : plugin_(&plugin), object_(object) {}
  Handle(Handle&& other) noexcept
      : plugin_(other.plugin_), object_(std::exchange(other.object_, nullptr)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(plugin_, other.plugin_);
    std::swap(object_, other.object_);
    return *this;
  }
  ~Handle() {
    if (object_ != nullptr) destroy();
  }

  T* get() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }

 protected:
  const Plugin& plugin() const { return *plugin_; }

 private:
  void destroy() noexcept;

  const Plugin* plugin_ = nullptr;
  T* object_ = nullptr;
};

}  // namespace tpu::pjrt

// Calls PJRT_<Name> with designated arguments, and returns them with the outputs filled in.
#define PJRT_CALL(plugin, Name, ...)                                                    \
  (plugin).call("PJRT_" #Name, &PJRT_Api::PJRT_##Name, offsetof(PJRT_Api, PJRT_##Name), \
                PJRT_##Name##_Args_STRUCT_SIZE, PJRT_##Name##_Args{__VA_ARGS__})
