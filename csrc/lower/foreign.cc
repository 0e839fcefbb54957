#include "lower/foreign.h"

#include <map>
#include <mutex>
#include <set>

#include "support/text.h"

namespace tpu::target {
namespace {

std::mutex mutex;

std::map<int64_t, Foreign>& defined() {
  static auto& functions = *new std::map<int64_t, Foreign>;
  return functions;
}

}  // namespace

std::string foreign_symbol(int64_t id) { return str("foreign_", id); }

void define_foreign(int64_t id, Foreign function) {
  const std::scoped_lock lock(mutex);
  defined().emplace(id, std::move(function));
}

double foreign_flops(int64_t id) {
  const std::scoped_lock lock(mutex);
  return defined().at(id).flops;
}

std::string foreign_functions(const ir::Graph& graph, bool for_tpu) {
  std::set<int64_t> called;
  for (const ir::Node* node : ir::topological_order(graph)) {
    if (node->op == ir::Op::Call) called.insert(node->attributes[0]);
  }
  const std::scoped_lock lock(mutex);
  std::string text;
  for (const int64_t id : called)
    text += for_tpu ? defined().at(id).for_tpu : defined().at(id).portable;
  return text;
}

}  // namespace tpu::target
