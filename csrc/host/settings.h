// The TORCH_TPU_* environment variables. A wrong value throws, naming the setting and its choices.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace tpu {

enum class EagerMode : uint8_t { DeferAndFuse, DeferNever, DeferNeverAndLaunchBlocking };

namespace settings {

// Any variable, without the spaces and quotes that .env files and copied commands leave around it.
std::optional<std::string> text(const char* name);

// "tpu", "cpu", "cuda", the path of a plugin, or nothing if the user did not choose.
std::optional<std::string> platform();
int cpu_devices();
bool cpu_kernels();
std::optional<std::filesystem::path> cache_directory();
int64_t cache_bytes();
bool fallback_is_error();
std::optional<std::string> verify();
EagerMode eager_mode();
bool padding();
bool captures_generate();
bool log_compiles();
bool chip_generator();
std::optional<std::filesystem::path> dump_directory();
std::optional<std::filesystem::path> profile_directory();
// Of the folder in which the processes of a job gather their traces.
std::optional<std::string> profile_name();

// Reads every setting, so that a mistake shows at once rather than when it first matters.
void validate();
std::vector<std::string> names();

}  // namespace settings
}  // namespace tpu
