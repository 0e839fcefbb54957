#include "ir/print.h"

#include <ranges>

namespace tpu::ir {
namespace {

std::string type_of(const Value& value) { return to_text(value.dtype(), value.shape()); }

std::string line_of(const Node& node, const std::string& operands) {
  const std::string attributes = to_text(node.attributes);
  return str(info(node.op).name, '(', operands, ')', attributes.empty() ? "" : " {", attributes,
             attributes.empty() ? "" : "}", " : ", to_text(node.dtype, node.shape));
}

class Printer {
 public:
  std::string print(const Graph& graph) {
    std::vector<std::string> parameters;
    for (const Value& parameter : graph.parameters)
      parameters.push_back(str(name(parameter.node()), ": ", type_of(parameter)));
    std::string text = str('(', join(parameters), ") {\n");
    for (const Node* node : topological_order(graph)) {
      if (numbers_.contains(node)) continue;
      text += str("  ", name(node), " = ", line_of(*node, names(node->operands)));
      text += str(*node->origin == '\0' ? "" : "  // ", node->origin, '\n');
    }
    return str(text, "  return ", names(graph.results), "\n}\n");
  }

 private:
  std::string name(const Node* node) {
    return str('%', numbers_.try_emplace(node, numbers_.size()).first->second);
  }
  std::string names(const auto& values) {
    return join(values | std::views::transform([&](const Value& x) { return name(x.node()); }));
  }

  std::unordered_map<const Node*, size_t> numbers_;
};

}  // namespace

std::string to_text(DType dtype, const Dims& shape) { return str(info(dtype).name, shape); }

std::string to_text(const Node& node) {
  return str(line_of(node, join(node.operands | std::views::transform(type_of))), " of ",
             node.origin);
}

std::string to_text(const Graph& graph) { return Printer().print(graph); }

}  // namespace tpu::ir
