#include "lower/stablehlo/printer.h"

#include <map>
#include <optional>
#include <span>
#include <unordered_map>

#include "ir/build/math.h"
#include "ir/results.h"
#include "lower/stablehlo/attributes.h"
#include "support/error.h"

namespace tpu::lower {
namespace {

using namespace ir;

std::string type_of(const Value& value) { return tensor_type(value.dtype(), value.shape()); }

std::string text_of(const Type& type) { return tensor_type(type.dtype, type.shape); }

// An origin may hold a name of the user's.
std::string escaped(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string out;
  for (const char letter : text) {
    const auto byte = static_cast<uint8_t>(letter);
    if (byte < ' ' || byte > '~' || letter == '"' || letter == '\\') {
      out += {'\\', kDigits[byte >> 4], kDigits[byte & 15]};
    } else {
      out += letter;
    }
  }
  return out;
}

// An ArgPool gives the greatest elements too, and an After its anchor.
std::vector<Type> stablehlo_results(const Node& node) {
  if (has_several_results(node.op)) return result_types(node);
  const Type own{node.dtype, node.shape};
  if (node.op == Op::ArgPool) return {{node.operands[0].dtype(), node.shape}, own};
  if (node.op == Op::After) return {own, {node.operands[1].dtype(), node.operands[1].shape()}};
  return {own};
}

// StableHLO takes the indices as one value, stacked along a last axis.
Value stack(const Values& indices) {
  DType dtype = DType::S32;
  for (const Value& index : indices) dtype = width(index.dtype()) == 8 ? DType::S64 : dtype;
  Values columns;
  for (const Value& index : indices)
    columns.push_back(unsqueeze(convert(index, dtype), index.rank()));
  return concat(columns, indices[0].rank());
}

// Of an op that combines elements.
std::optional<Op> combiner_of(const Node& node) {
  if (node.op == Op::Reduce) return node.as<attr::Reduce>().combiner;
  if (node.op == Op::Scan) return node.as<attr::Scan>().combiner;
  if (node.op == Op::Pool) return node.as<attr::Pool>().combiner;
  if (node.op == Op::Scatter) return node.as<attr::Scatter>().combiner;
  const bool reduces = node.op == Op::Collective && node.as<Collective>().reduces();
  return reduces ? std::optional(node.as<Collective>().combiner) : std::nullopt;
}

// Gives each node exactly the operands of its StableHLO op.
Value with_explicit_operands(const Node& node, Values operands) {
  if (is_elementwise(node.op)) {
    for (Value& operand : operands) operand = broadcast_to(operand, node.shape);
  } else if (node.op == Op::Reduce || node.op == Op::Scan || node.op == Op::Pool) {
    operands.push_back(identity_of(*combiner_of(node), node.dtype));
  } else if (node.op == Op::ArgPool) {
    operands.append({lowest(operands[0].dtype()), highest(node.dtype)});
  } else if (node.op == Op::Gather) {
    operands = {operands[0], stack(operands.slice(1, operands.size()))};
  } else if (node.op == Op::Scatter) {
    operands = {operands[0], stack(operands.slice(2, operands.size())), operands[1]};
  }
  return with_operands(node, std::move(operands));
}

Graph region(const std::vector<DType>& dtypes,
             const std::function<Value(const Value&, const Value&)>& body) {
  Graph graph;
  for (const DType dtype : dtypes) graph.parameters.push_back(make(Op::Parameter, dtype, {}));
  graph.results = {body(graph.parameters[0], graph.parameters[1])};
  return graph;
}

Graph combiner_region(Op combiner, DType dtype) {
  return region({dtype, dtype},
                [&](const Value& a, const Value& b) { return combine(combiner, a, b); });
}

Graph comparator_region(const Node& node) {
  const DType key = node.operands[0].dtype();
  const DType position = node.operands[1].dtype();
  return region({key, key, position, position}, [&](Value a, Value b) {
    if (node.as<attr::Sort>().descending) std::swap(a, b);
    return is(key, kFloat) ? (a < b) | (isnan(b) & ~isnan(a)) : a < b;
  });
}

Graph arg_pool_region(const Node& node) {
  const DType key = node.operands[0].dtype();
  Graph graph;
  for (const DType dtype : {key, node.dtype, key, node.dtype})
    graph.parameters.push_back(make(Op::Parameter, dtype, {}));
  const Value a = graph.parameters[0], i = graph.parameters[1];
  const Value b = graph.parameters[2], j = graph.parameters[3];
  const Value second = (b > a) | ((b == a) & (j < i)) | (isnan(b) & (~isnan(a) | (j > i)));
  graph.results = {where(second, b, a), where(second, j, i)};
  return graph;
}

// Prints the body of a function or of a region. Identical lines are printed once.
class BlockPrinter {
 public:
  // The names of a region differ from those around it by `prefix`. Its last parameters are values
  // from outside, which StableHLO has it use by their `outer` names.
  BlockPrinter(const Graph& graph, std::string prefix, std::span<const std::string> outer = {})
      : prefix_(std::move(prefix)), results_(graph.results.begin(), graph.results.end()) {
    const size_t own = graph.parameters.size() - outer.size();
    for (size_t i = 0; i < graph.parameters.size(); ++i) {
      const Value& parameter = graph.parameters[i];
      const std::string name = i < own ? str('%', prefix_, "arg", i) : outer[i - own];
      names_[parameter.node()] = name;
      if (i < own) parameters_.push_back(str(name, ": ", type_of(parameter)));
    }
    for (const Node* node : topological_order(graph)) {
      if (!names_.contains(node)) names_[node] = print(*node);
    }
  }

  std::vector<std::string>& parameters() { return parameters_; }
  std::string result_types() const { return types(results_); }
  std::string body(std::string_view terminator) const {
    return str(lines_, "  \"", terminator, "\"(", names(results_), ") : (", types(results_),
               ") -> ()\n");
  }

 private:
  std::string names(const Values& values) const {
    return join(values |
                std::views::transform([&](const Value& x) { return names_.at(x.node()); }));
  }
  static std::string types(const Values& values) {
    return join(values | std::views::transform(type_of));
  }

  std::string as_region() const {
    return str("{\n", parameters_.empty() ? "" : str("  ^bb0(", join(parameters_), "):\n"),
               body("stablehlo.return"), "  }");
  }

  static std::string region_of(const Node& node) {
    const auto text = [](const Graph& graph) {
      return str(" (", BlockPrinter(graph, "r").as_region(), ')');
    };
    if (node.op == Op::Sort) return text(comparator_region(node));
    if (node.op == Op::ArgPool) return text(arg_pool_region(node));
    const auto combiner = combiner_of(node);
    return combiner ? text(combiner_region(*combiner, node.dtype)) : "";
  }

  // Gives the name of the line's results.
  std::string emit(const Node& node, const std::string& line, int64_t results) {
    const auto [entry, added] = printed_.try_emplace(line, str('%', prefix_, printed_.size()));
    if (added) {
      lines_ += str("  ", entry->second, results > 1 ? str(':', results) : "", " = ", line,
                    " loc(\"", escaped(node.origin), "\")\n");
    }
    return entry->second;
  }

  // The operands of a Loop or a Branch that are not its `own` are only used by its regions.
  std::string print_with_regions(const Node& node) {
    const std::vector<Type> results = ir::result_types(node);
    const int64_t state = node.op == Op::Loop ? std::ssize(results) : 0;
    std::vector<std::string> outer, regions;
    for (const Value& x : node.operands.slice(state, node.operands.size()))
      outer.push_back(names({x}));
    for (const Graph* graph : regions_of(node))
      regions.push_back(
          BlockPrinter(*graph, str(prefix_, 'l', printed_.size(), '_'), outer).as_region());
    const Values own = node.operands.slice(0, std::max<int64_t>(state, 1));
    return emit(node,
                str('"', name_of(node), "\"(", names(own), ") (", join(regions), ") : (",
                    types(own), ") -> (", join(results | std::views::transform(text_of)), ')'),
                std::ssize(results));
  }

  std::string print(const Node& node) {
    if (node.op == Op::Result) return str(names(node.operands), '#', node.as<attr::Result>().index);
    if (has_regions(node.op)) return print_with_regions(node);
    TPU_REQUIRE(!name_of(node).empty(), info(node.op).name, " has no StableHLO form");
    const std::vector<Type> results = stablehlo_results(node);
    const std::string listed = attributes_of(node),
                      gives = join(results | std::views::transform(text_of));
    const std::string name =
        emit(node,
             str('"', name_of(node), "\"(", names(node.operands), ')', region_of(node),
                 listed.empty() ? "" : str(" {", listed, '}'), " : (", types(node.operands),
                 ") -> ", results.size() == 1 ? gives : str('(', gives, ')')),
             std::ssize(results));
    return node.op == Op::ArgPool ? name + "#1" : node.op == Op::After ? name + "#0" : name;
  }

  std::string prefix_;
  Values results_;
  std::vector<std::string> parameters_;
  std::unordered_map<const Node*, std::string> names_;
  std::unordered_map<std::string, std::string> printed_;
  std::string lines_;
};

std::string called_functions(const Graph& graph, std::string Foreign::* form) {
  std::map<int64_t, const Foreign*> called;
  for (const Node* node : all_nodes(graph)) {
    if (node->op != Op::Call) continue;
    const Foreign& function = *node->as<attr::Call>().function;
    called[function.id] = &function;
  }
  std::string text;
  for (const auto& [id, function] : called) text += function->*form;
  return text;
}

}  // namespace

std::string print_stablehlo(const Graph& graph, const std::vector<int64_t>& donations,
                            std::string Foreign::* form) {
  BlockPrinter block(rewrite(graph, with_explicit_operands), "");
  std::vector<std::string>& parameters = block.parameters();
  for (size_t i = 0; i < donations.size(); ++i) {
    if (donations[i] >= 0) parameters[i] += str(" {tf.aliasing_output = ", donations[i], " : i32}");
  }
  return str("module @torch_tpu {\nfunc.func @main(", join(parameters), ") -> (",
             block.result_types(), ") {\n", block.body("func.return"), "}\n",
             called_functions(graph, form), "}\n");
}

}  // namespace tpu::lower
