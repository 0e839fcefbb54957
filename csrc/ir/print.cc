#include "ir/print.h"

#include <ranges>

#include "ir/results.h"

namespace tpu::ir {
namespace {

std::string type_of(const Value& value) { return to_text(value.dtype(), value.shape()); }

std::string types_of(const Node& node) {
  if (!has_several_results(node.op)) return to_text(node.dtype, node.shape);
  const std::vector<Type> types = result_types(node);
  return str('(', join(types | std::views::transform([](const Type& type) {
                         return to_text(type.dtype, type.shape);
                       })),
             ')');
}

std::string line_of(const Node& node, const std::string& operands) {
  const std::string attributes = to_text(node.attributes);
  return str(info(node.op).name, '(', operands, ')', attributes.empty() ? "" : " {", attributes,
             attributes.empty() ? "" : "}");
}

class Printer {
 public:
  std::string print(const Graph& graph, const std::string& indent) {
    std::vector<std::string> parameters;
    parameters.reserve(graph.parameters.size());
    for (const Value& parameter : graph.parameters)
      parameters.push_back(str(name(parameter.node()), ": ", type_of(parameter)));
    std::string text = str(indent, '(', join(parameters), ") {\n");
    for (const Node* node : topological_order(graph)) {
      if (numbers_.contains(node)) continue;
      text += str(indent, "  ", name(node), " = ", line_of(*node, names(node->operands)), " : ",
                  types_of(*node));
      text += str(*node->origin == '\0' ? "" : "  // ", node->origin, '\n');
      for (const Graph* region : regions_of(*node)) text += print(*region, indent + "    ");
    }
    return str(text, indent, "  return ", names(graph.results), '\n', indent, "}\n");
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
  return str(line_of(node, join(node.operands | std::views::transform(type_of))), " : ",
             to_text(node.dtype, node.shape), " of ", node.origin);
}

std::string to_text(const Graph& graph) { return Printer().print(graph, ""); }

}  // namespace tpu::ir
