// Tests of the core with no torch, so that they run under every sanitizer.
#pragma once

#include <filesystem>
#include <functional>

#include "support/error.h"

namespace tpu::testing {

// `folder` is the test's own, and does not exist yet.
using Test = void (*)(const std::filesystem::path& folder);
bool add(std::string_view file, std::string_view name, Test test) noexcept;

// What `body` throws, or "" if it returns.
std::string error_of(const std::function<void()>& body);

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

}  // namespace tpu::testing

#define EXPECT(condition) TPU_REQUIRE((condition), "line ", __LINE__, ": expected " #condition)

#define TEST(name)                                                            \
  void name(const std::filesystem::path& folder);                             \
  const bool name##_is_added = ::tpu::testing::add(__FILE__, #name, &(name)); \
  void name([[maybe_unused]] const std::filesystem::path& folder)
