// Runs the tests of SUBSYSTEM_test.cc, or all.
#include <iostream>
#include <map>
#include <vector>

#include "testing.h"

namespace tpu::testing {
namespace {

// In the order of the alphabet, the tests that fork come before those that start PJRT.
auto& all() {
  static std::map<std::string, std::vector<std::pair<std::string_view, Test>>> tests;
  return tests;
}

}  // namespace

bool add(std::string_view file, std::string_view name, Test test) noexcept {
  all()[std::filesystem::path(file).stem()].emplace_back(name, test);
  return true;
}

std::string error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

}  // namespace tpu::testing

int main(int count, char** arguments) {
  if (count < 2) {
    std::cerr << "usage: core_test EMPTY_FOLDER [SUBSYSTEM]\n";
    return 2;
  }
  int passed = 0, failed = 0;
  for (const auto& [file, tests] : tpu::testing::all()) {
    if (count > 2 && file != tpu::str(arguments[2], "_test")) continue;
    for (const auto& entry : tests) {
      const auto folder = std::filesystem::path(arguments[1]) / entry.first;
      const std::string error = tpu::testing::error_of([&] { entry.second(folder); });
      if (!error.empty()) std::cerr << entry.first << ": " << error << '\n';
      ++(error.empty() ? passed : failed);
    }
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed > 0 || passed == 0 ? 1 : 0;
}
