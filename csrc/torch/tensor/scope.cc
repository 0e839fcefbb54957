#include "torch/tensor/scope.h"

#include <unordered_set>
#include <utility>

#include "support/locks.h"

namespace tpu::device {
namespace {

// Every op asks this, and a string would first have to be constructed for its thread.
thread_local constinit bool has_scope = false;
thread_local std::string current;

}  // namespace

std::string exchange_scope(std::string scope) {
  has_scope = !scope.empty();
  return std::exchange(current, std::move(scope));
}

const char* in_scope(const char* op) {
  if (!has_scope) return op;
  // Names that count steps would otherwise fill the memory.
  constexpr size_t kMostNames = 1 << 16;
  static Mutex mutex;
  static auto& names = *new std::unordered_set<std::string>;
  std::string name = current + '/' + op;
  const std::scoped_lock lock(mutex);
  const bool is_full = names.size() >= kMostNames && !names.contains(name);
  return is_full ? op : names.insert(std::move(name)).first->c_str();
}

}  // namespace tpu::device
