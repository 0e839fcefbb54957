#include "host/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "support/error.h"

namespace tpu::settings {

std::optional<std::string> text(const char* name) {
  const char* raw = std::getenv(name);
  std::string_view value = raw == nullptr ? "" : raw;
  constexpr std::string_view kSpaces = " \t\r\n";
  value.remove_prefix(std::min(value.find_first_not_of(kSpaces), value.size()));
  value = value.substr(0, value.find_last_not_of(kSpaces) + 1);
  if (value.size() >= 2 && value.front() == value.back() && (value[0] == '"' || value[0] == '\'')) {
    value = value.substr(1, value.size() - 2);
  }
  return value.empty() ? std::nullopt : std::optional<std::string>(value);
}

namespace {

std::string lower(std::string value) {
  for (char& letter : value) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return value;
}

[[noreturn]] void reject(const char* name, std::string_view expected) {
  fail(name, " is \"", text(name).value_or(""), "\"; set it to ", expected);
}

bool means_off(const std::string& value) {
  const std::string word = lower(value);
  return word == "0" || word == "off" || word == "false" || word == "no";
}

bool flag(const char* name, bool by_default) {
  const auto value = text(name);
  if (!value) return by_default;
  if (means_off(*value)) return false;
  const std::string word = lower(*value);
  if (word == "1" || word == "on" || word == "true" || word == "yes") return true;
  reject(name, "1 or 0 (also true or false, on or off, yes or no)");
}

std::filesystem::path home() {
  if (const auto value = text("HOME")) return *value;
  const passwd* user = getpwuid(geteuid());
  return user != nullptr ? user->pw_dir : "/";
}

std::filesystem::path expand(const std::string& path) {
  if (path == "~") return home();
  return std::filesystem::absolute(path.starts_with("~/") ? home() / path.substr(2)
                                                          : std::filesystem::path(path));
}

std::optional<std::filesystem::path> optional_path(const char* name) {
  const auto value = text(name);
  return value && !means_off(*value) ? std::optional(expand(*value)) : std::nullopt;
}

}  // namespace

std::optional<std::string> platform() {
  const auto value = text("TORCH_TPU_PLATFORM");
  if (!value) return std::nullopt;
  std::string name = lower(*value);
  if (name == "tpu" || name == "cpu" || name == "cuda") return name;
  if (name.find('/') != std::string::npos || name.ends_with(".so")) return expand(*value).string();
  reject("TORCH_TPU_PLATFORM",
         "tpu, cpu, cuda, the path of a PJRT plugin, or (before torch is imported) off");
}

int cpu_devices() {
  const std::string value = text("TORCH_TPU_CPU_DEVICES").value_or("1");
  int count = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), count);
  if (error != std::errc() || end != value.data() + value.size() || count < 1 || count > 64) {
    reject("TORCH_TPU_CPU_DEVICES", "a whole number from 1 to 64");
  }
  return count;
}

bool cpu_kernels() { return flag("TORCH_TPU_CPU_KERNELS", true); }

std::optional<std::filesystem::path> cache_directory() {
  if (text("TORCH_TPU_CACHE_DIR")) return optional_path("TORCH_TPU_CACHE_DIR");
  const auto base = text("XDG_CACHE_HOME");
  return (base ? expand(*base) : home() / ".cache") / "torch_tpu";
}

int64_t cache_bytes() {
  const std::string value = lower(text("TORCH_TPU_CACHE_SIZE").value_or("4g"));
  double amount = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), amount);
  std::string unit(end, value.data() + value.size());
  std::erase(unit, ' ');
  for (const std::string_view prefix : {"", "k", "m", "g", "t"}) {
    const bool named = unit == prefix || unit == str(prefix, "b") || unit == str(prefix, "ib");
    if (named && error == std::errc() && amount >= 1 && amount < 1e18) {
      return static_cast<int64_t>(amount);
    }
    amount *= 1024;
  }
  reject("TORCH_TPU_CACHE_SIZE", "a size such as 500MB or 4GB");
}

bool fallback_is_error() {
  const std::string value = lower(text("TORCH_TPU_FALLBACK").value_or("warn"));
  if (value != "warn" && value != "error") reject("TORCH_TPU_FALLBACK", "warn or error");
  return value == "error";
}

std::optional<std::string> verify() {
  const auto value = text("TORCH_TPU_VERIFY");
  return value && !means_off(*value) ? std::optional(lower(*value)) : std::nullopt;
}

EagerMode eager_mode() {
  const bool fuse = flag("TORCH_TPU_DEFER_AND_FUSE", true);
  if (flag("TORCH_TPU_LAUNCH_BLOCKING", false)) return EagerMode::DeferNeverAndLaunchBlocking;
  return fuse ? EagerMode::DeferAndFuse : EagerMode::DeferNever;
}

bool padding() { return flag("TORCH_TPU_PADDING", true); }

bool captures_generate() { return flag("TORCH_TPU_CAPTURE_GENERATE", true); }

bool log_compiles() { return flag("TORCH_TPU_LOG_COMPILES", false); }

bool chip_generator() {
  const std::string value = lower(text("TORCH_TPU_RANDOM").value_or("threefry"));
  if (value != "threefry" && value != "chip") reject("TORCH_TPU_RANDOM", "threefry or chip");
  return value == "chip";
}

std::optional<std::filesystem::path> dump_directory() {
  return optional_path("TORCH_TPU_DUMP_DIR");
}

std::optional<std::filesystem::path> profile_directory() {
  // The second is its name in Google's backend.
  return optional_path(text("TORCH_TPU_PROFILE_DIR") ? "TORCH_TPU_PROFILE_DIR"
                                                     : "TORCH_TPU_PROFILER_OUTPUT_DIR");
}

std::optional<std::string> profile_name() {
  auto name = text("TORCH_TPU_XPROF_SESSION_ID");
  if (name && (name->find('/') != std::string::npos || name->starts_with('.')))
    reject("TORCH_TPU_XPROF_SESSION_ID", "the name of a folder, with no slash or leading dot");
  return name;
}

void validate() {
  platform();
  cpu_devices();
  cpu_kernels();
  cache_bytes();
  fallback_is_error();
  eager_mode();
  padding();
  captures_generate();
  log_compiles();
  chip_generator();
  profile_name();
}

std::vector<std::string> names() {
  return {"TORCH_TPU_PLATFORM",
          "TORCH_TPU_CPU_DEVICES",
          "TORCH_TPU_CPU_KERNELS",
          "TORCH_TPU_CACHE_DIR",
          "TORCH_TPU_CACHE_SIZE",
          "TORCH_TPU_FALLBACK",
          "TORCH_TPU_VERIFY",
          "TORCH_TPU_PADDING",
          "TORCH_TPU_DEFER_AND_FUSE",
          "TORCH_TPU_LAUNCH_BLOCKING",
          "TORCH_TPU_LOG_COMPILES",
          "TORCH_TPU_DUMP_DIR",
          "TORCH_TPU_PROFILE_DIR",
          "TORCH_TPU_TOPOLOGY",
          "TORCH_TPU_CAPTURE_GENERATE",
          "TORCH_TPU_RANDOM",
          "TORCH_TPU_PROFILER_OUTPUT_DIR",
          "TORCH_TPU_XPROF_SESSION_ID",
          "TORCH_TPU_BASE_PORT",
          "TORCH_TPU_SLICEBUILDER_ADDRESSES"};
}

}  // namespace tpu::settings
