#include "ir/build/checks.h"
#include "ir/build/math.h"
#include "ir/flops.h"
#include "ir/print.h"
#include "ir/results.h"
#include "ir/verify.h"
#include "shapes/close.h"
#include "testing.h"

namespace {

using namespace tpu;
using namespace tpu::ir;
using testing::contains;

Value parameter(const Dims& shape, DType dtype = DType::F32) {
  return make(Op::Parameter, dtype, shape);
}
std::string objection(const Graph& graph) {
  return testing::error_of([&] { verify(graph); });
}
int64_t count(const std::vector<const Node*>& nodes, Op op) {
  return std::ranges::count(nodes, op, &Node::op);
}

TEST(a_graph_prints_with_named_attributes) {
  const OriginScope origin("aten::sum");
  const Value x = parameter({2, 3});
  EXPECT(to_text(Graph{{x}, {sum(x, {1})}}) ==
         "(%0: Float[2, 3]) {\n"
         "  %1 = Reduce(%0) {combiner=Add, axes=[1]} : Float[2]  // aten::sum\n"
         "  return %1\n"
         "}\n");
}

TEST(the_verifier_names_what_is_wrong) {
  const Value x = parameter({2, 3}), y = parameter({3});
  EXPECT(objection({{x, y}, {x + y, sort(x, 1, true).indices}}).empty());
  EXPECT(contains(objection({{x}, {x + y}}), "neither a constant nor among the parameters"));
  EXPECT(contains(objection({{x, y}, {make(Op::Add, DType::F32, {2, 3}, {x, y})}}),
                  "an operand has [3]"));
  EXPECT(contains(
      objection({{x}, {make(Op::Reduce, DType::F32, {3}, {x}, attr::Reduce{Op::Add, {1}})}}),
      "its type should be Float[2]"));
  EXPECT(contains(objection({{x}, {make(Op::Reduce, DType::F32, {2}, {x}, attr::Concat{1})}}),
                  "the attributes of another op"));
  EXPECT(
      contains(objection({{x}, {~sort(x, 1, true).values->operands[0]}}), "through Result nodes"));
}

TEST(the_verifier_looks_into_regions) {
  const Value x = parameter({3}), inner = parameter({3});
  const auto loop = [&](const Value& next) {
    const auto region = [&](const Value& result) {
      return std::make_shared<Graph>(Graph{{inner}, {result}});
    };
    return make_several(Op::Loop, {x}, attr::Loop{region(sum(inner) < 1), region(next)})[0];
  };
  EXPECT(objection({{x}, {loop(inner + inner)}}).empty());
  EXPECT(
      contains(objection({{x}, {loop(inner + x)}}), "neither a constant nor among the parameters"));
  EXPECT(
      contains(objection({{x}, {loop(sum(inner))}}), "results of the body have the wrong types"));
}

TEST(a_loop_is_closed_and_leaves_outside_what_does_not_change) {
  const Value x = parameter({3}), y = parameter({3});
  const Value last = for_loop(
      constant(4, DType::S32), {x},
      [&](const Value& /*turn*/, const Values& state) { return Values{state[0] * exp(y)}; })[0];
  const Graph graph{{x, y}, {last}};
  EXPECT(objection(graph).empty());
  EXPECT(count(topological_order(graph), Op::Exp) == 1 &&
         count(topological_order(graph), Op::Mul) == 0);
  EXPECT(count(all_nodes(graph), Op::Mul) == 1);
}

TEST(checks_come_out_of_nested_regions) {
  const Value x = parameter({3});
  CheckList made;
  const Value last =
      for_loop(constant(2, DType::S32), {x}, [&](const Value& turn, const Values& state) {
        return branch(
            turn == 1,
            [&] {
              check(state[0] < 0, {Violation::BadValue});
              return state;
            },
            [&] { return state; });
      })[0];
  EXPECT(made.checks.size() == 1);
  const Graph graph{{x}, {last, made.checks[0]}};
  EXPECT(objection(graph).empty());
  EXPECT(count(all_nodes(graph), Op::Check) == 1);
}

TEST(flops_count_every_turn) {
  const Value x = parameter({4, 4});
  const auto square = [](const Value& /*turn*/, const Values& state) {
    return Values{matmul(state[0], state[0], Precision::Highest)};
  };
  const Value last = for_loop(3, {x}, [&](const Value& /*turn*/, const Values& state) {
    return for_loop(5, state, square);
  })[0];
  EXPECT(count_flops({.results = {last}}) == 3 * 5 * 2 * 64);
}

TEST(two_traces_of_one_node_live_at_once) {
  const Value shared = exp(make_data(DType::F32, {3}, nullptr));
  const Value other = make_data(DType::F32, {5, 3}, nullptr);
  const shapes::Trace first({shared + shared});
  const std::string before = to_text(shapes::close(first, nullptr));
  const shapes::Trace second({other, sum(other * shared), shared});
  EXPECT(to_text(shapes::close(first, nullptr)) == before);
  EXPECT(first.output_index(shared.node()) == -1 && second.output_index(shared.node()) == 2);
  EXPECT(objection(shapes::close(second, nullptr)).empty());
}

TEST(only_what_nothing_else_reaches_is_donatable) {
  const Value held = make_data(DType::F32, {3}, nullptr);
  const Value total = held + make_data(DType::F32, {3}, nullptr);
  const shapes::Trace trace({total});
  EXPECT(trace.find_donatable(std::array{total.node()}) == std::vector({false, true}));
  EXPECT(trace.find_donatable({}) == std::vector({false, false}));
}

}  // namespace
