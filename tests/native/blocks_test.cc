#include <random>

#include "blocks/split.h"
#include "ir/build/math.h"
#include "ir/verify.h"
#include "testing.h"

namespace {

using namespace tpu;
using namespace tpu::ir;

// A graph whose inputs are made as they are needed, and may all be donated.
class Model {
 public:
  Value input(const Dims& shape) {
    return graph_.parameters.emplace_back(make(Op::Parameter, DType::F32, shape));
  }
  void output(const Value& value) { graph_.results.push_back(value); }

  // Kinds differ in their width.
  Value layer(const Value& x, int64_t kind = 0) {
    Value y = x;
    for (int64_t width = 16 + 8 * kind; width < 24 + 8 * kind; ++width)
      y = tanh(matmul(exp(matmul(y, input({8, width}), Precision::Highest)), input({width, 8}),
                      Precision::Highest));
    return x + y;
  }

  std::optional<blocks::Split> split() const {
    auto result = blocks::split(graph_, {}, std::vector(graph_.parameters.size(), true));
    for (size_t i = 0; result && i < result->blocks.size(); ++i) verify(result->blocks[i].graph);
    return result;
  }
  // Of the blocks, and of the nodes in them.
  std::pair<size_t, size_t> counts() const {
    const blocks::Split parts = split().value_or(blocks::Split{.blocks = {{graph_}}});
    size_t nodes = 0;
    for (const auto& block : parts.blocks) nodes += all_nodes(block.graph).size();
    return {parts.blocks.size(), nodes};
  }

 private:
  Graph graph_;
};

Model stack_of(int layers, const std::function<int64_t(int)>& kind) {
  Model model;
  Value x = sin(model.input({4, 8}));
  for (int layer = 0; layer < layers; ++layer) x = model.layer(x, kind(layer));
  model.output(sum(x));
  return model;
}

TEST(a_small_graph_stays_whole) {
  EXPECT(!stack_of(2, [](int /*layer*/) { return 0; }).split());
}

TEST(depth_adds_launches_and_nothing_to_compile) {
  const auto same = [](int /*layer*/) { return 0; };
  EXPECT(stack_of(8, same).counts() == stack_of(200, same).counts());
  EXPECT(stack_of(200, same).counts().first <= 3);
}

TEST(layers_may_be_of_several_kinds_in_any_order) {
  std::mt19937 random(0);
  const size_t one_of_each = stack_of(3, [](int layer) { return layer; }).counts().second;
  EXPECT(stack_of(300, [&](int /*layer*/) { return random() % 3; }).counts().second <
         3 * one_of_each);
}

TEST(offsets_that_advance_become_words) {
  const auto rows = [](int64_t count) {
    Model model;
    const Value x = model.input({1000, 4});
    Value sums = model.input({1000, 4}), last = model.input({1, 4});
    for (int64_t row = 0; row < count; ++row)
      sums = update(sums, last = last + narrow(x, 0, row, 1), {row, 0});
    model.output(sums);
    return model;
  };
  EXPECT(rows(1000).counts().first <= 3 &&
         rows(1000).counts().second < 2 * rows(100).counts().second);
  const blocks::Split split = rows(1000).split().value_or(blocks::Split());
  // The offset for reading and for writing is one word.
  EXPECT(split.schedule.constants.size() <= 1000);
  EXPECT(std::ranges::count(split.blocks.at(split.schedule.steps.at(1).block).donatable, true) > 0);
}

TEST(an_optimiser_is_taken_parameter_by_parameter) {
  Model model;
  std::vector<Value> weights(500);
  for (int i = 0; i < 500; ++i) weights[i] = model.input({1000, 100 + i % 3});
  for (int op = 0; op < 10; ++op) {
    for (Value& weight : weights) weight = weight * (op + 2);
  }
  for (const Value& weight : weights) model.output(weight);
  const blocks::Split split = model.split().value_or(blocks::Split());
  size_t results = 0;
  for (const auto& step : split.schedule.steps) results += step.results.size();
  // For each shape a pair, and one that is left over.
  EXPECT(results == weights.size() && split.blocks.size() <= 6);
}

TEST(what_does_not_repeat_is_cut_into_blocks_of_bounded_size) {
  Model model;
  Value x = model.input({4});
  for (int i = 0; i < 10'000; ++i) x = x * (i + 2);
  model.output(x);
  const size_t blocks = model.counts().first;
  EXPECT(blocks >= 10 && blocks <= 20);
}

}  // namespace
