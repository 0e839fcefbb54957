// Each pass by itself, on the smallest graph that it changes.
#include <set>

#include "ir/build/math.h"
#include "ir/build/matrix.h"
#include "ir/build/packed_matmul.h"
#include "ir/build/paged_attention.h"
#include "ir/verify.h"
#include "platform/cpu/cpu.h"
#include "platform/cuda/cuda.h"
#include "platform/tpu/refusals.h"
#include "platform/tpu/tpu.h"
#include "testing.h"

namespace {

using namespace tpu;
using namespace tpu::ir;

lower::Passes passes_of_all_platforms() {
  static diagnostics::Reports reports;
  static const platform::PallasKernels::Exporter no_jax;
  static platform::PallasKernels pallas(no_jax, reports);
  lower::Passes all = platform::Cpu(pallas, true).passes();
  std::ranges::copy(platform::Tpu(pallas).passes(), std::back_inserter(all));
  std::ranges::copy(platform::Cuda(pallas).passes(), std::back_inserter(all));
  return all;
}

std::set<std::string_view> tested;

Value input(const Dims& shape, DType dtype = DType::F32) {
  return make(Op::Parameter, dtype, shape);
}

// The nodes that a pass makes of `result`. It must leave a valid graph, with the same type.
class After {
 public:
  After(std::string_view pass, const Value& result) : graph_{.results = {result}} {
    for (const Node* node : topological_order(graph_)) {
      if (node->op == Op::Parameter) graph_.parameters.emplace_back(node);
    }
    const lower::Passes all = passes_of_all_platforms();
    const auto found = std::ranges::find(all, pass, &lower::Pass::name);
    EXPECT(found != all.end());
    graph_ = lower::run({*found}, graph_,
                        [](std::string_view /*title*/, const Graph& graph) { verify(graph); });
    EXPECT(graph_.results[0].dtype() == result.dtype() &&
           graph_.results[0].shape() == result.shape());
    tested.insert(pass);
  }

  int64_t count(Op op) const { return std::ranges::count(all_nodes(graph_), op, &Node::op); }
  // The elements of the largest first operand of an op.
  int64_t largest(Op op) const {
    int64_t most = 0;
    for (const Node* node : all_nodes(graph_))
      most = std::max(most, node->op == op ? node->operands[0].numel() : 0);
    return most;
  }
  const Node& result() const { return *graph_.results[0].node(); }

 private:
  Graph graph_;
};

Values attention(int64_t length) {
  const Value x = input({1, 1, length, 8});
  return Attention{.query = x, .key = x, .value = x, .scale = constant(1, DType::F32)}.build();
}

Value convolution(int64_t batch_groups = 1) {
  return convolve(input({2, 3, 8}), input({4, 3, 3}), {{.size = 3}}, Precision::Highest, 1,
                  batch_groups);
}

TEST(a_top_k_sorts_little) {
  const Value sorted = sort(input({10'000}), 0, true).values;
  EXPECT(After("expand-top-k", narrow(sorted, 0, 0, 4)).largest(Op::Sort) <= 200);
  EXPECT(After("expand-top-k", narrow(sorted, 0, 1, 4)).largest(Op::Sort) == 10'000);
}

TEST(a_factorisation_is_one_call_or_a_loop_for_each_block) {
  const Value factor = matrix::cholesky(input({256, 256}));
  EXPECT(After("call-lapack", factor).count(Op::Kernel) == 1);
  const After blocks("expand-linalg", factor);
  EXPECT(blocks.count(Op::Loop) == 3 && blocks.count(Op::Matmul) == 1);
  const Value unpivoted = matrix::Lu::of(input({4, 4}), false).factors;
  EXPECT(After("call-lapack", unpivoted).count(Op::Linalg) == 1);
}

TEST(updates_become_dynamic) {
  EXPECT(After("expand-updates", update(input({8}), input({2}), {3})).result().op ==
         Op::DynamicUpdate);
}

TEST(a_single_scatter_is_an_update) {
  const auto write = [](int64_t count) {
    return scatter(Op::Select, input({8}), {0}, {input({count}, DType::S32)}, input({count}));
  };
  EXPECT(After("expand-single-scatters", write(1)).result().op == Op::DynamicUpdate);
  EXPECT(After("expand-single-scatters", write(2)).result().op == Op::Scatter);
}

TEST(only_log_scans_are_halved) {
  EXPECT(After("expand-log-scans", scan(Op::LogAddExp, input({9}), 0)).count(Op::Scan) == 0);
  EXPECT(After("expand-log-scans", scan(Op::Add, input({9}), 0)).count(Op::Scan) == 1);
}

TEST(both_results_of_attention_share_its_expansion) {
  const Values results = attention(4);
  const After after("expand-attention", sum(results[0]) + sum(results[1]));
  EXPECT(after.count(Op::Attention) == 0 && after.count(Op::Matmul) == 2);
}

TEST(long_attention_never_holds_its_scores) {
  const After after("tile-long-attention", attention(2048)[0]);
  EXPECT(after.count(Op::Loop) == 2 && after.largest(Op::Exp) == int64_t{512} * 512);
  EXPECT(After("tile-long-attention", attention(512)[0]).count(Op::Attention) == 1);
}

TEST(a_pass_reaches_into_loops) {
  const Value last = for_loop(
      constant(2, DType::S32), {input({1, 1, 4, 8})}, [](const Value& /*turn*/, const Values& x) {
        return Values{
            Attention{.query = x[0], .key = x[0], .value = x[0], .scale = constant(1, DType::F32)}
                .build()[0]};
      })[0];
  const After after("expand-attention", last);
  EXPECT(after.count(Op::Loop) == 1 && after.count(Op::Attention) == 0);
}

TEST(a_product_across_ranks_is_gathered_first) {
  const auto kind_after = [](Op combiner) {
    const After after("expand-collectives",
                      exchange({Collective::Kind::AllReduce, combiner, 0, 2}, input({4})));
    return after.result().op;
  };
  EXPECT(kind_after(Op::Mul) == Op::Reduce && kind_after(Op::Add) == Op::Collective);
}

TEST(threefry_has_twenty_rounds) {
  const Value word = input({4}, DType::U32);
  EXPECT(After("expand-threefry", threefry(word, word, word, word)).count(Op::ShiftLeft) == 20);
}

TEST(a_ragged_product_is_a_loop) {
  const After after(
      "expand-ragged-products",
      ragged_matmul(input({64, 8}), input({4, 8, 8}), input({4}, DType::S32), Precision::Highest));
  EXPECT(after.count(Op::RaggedMatmul) == 0 && after.count(Op::Loop) == 1);
}

TEST(paged_attention_gathers_a_tile_of_pages_at_a_time) {
  const Value each = input({3}, DType::S32);
  const PagedAttention attention{.query = input({100, 4, 8}),
                                 .pages = input({1000, 2, 16, 16}),
                                 .table = input({3, 64}, DType::S32),
                                 .ends = each,
                                 .lengths = each,
                                 .scale = input({})};
  const After after("tile-paged-attention", attention.build());
  EXPECT(after.count(Op::Loop) == 2 && after.largest(Op::Exp) == int64_t{4} * 32 * 128);
  EXPECT(After("call-kernels", attention.build()).result().op == Op::Kernel);
}

TEST(packed_weights_are_neither_interleaved_nor_gathered) {
  const PackedMatmul product{.x = input({2, 64}),
                             .weights = {.codes = input({8, 32}, DType::U8),
                                         .scales = input({8, 2}),
                                         .code_book = std::vector<float>(16),
                                         .bits = 4,
                                         .group = 32}};
  const After after("expand-packed-products", product.build());
  EXPECT(after.count(Op::Matmul) == 2 && after.count(Op::Concat) + after.count(Op::Gather) == 0);
  EXPECT(After("call-kernels", product.build()).result().op == Op::Kernel);
}

TEST(only_products_of_long_integers_are_sums) {
  const auto products = [](DType dtype) {
    return After("expand-long-products",
                 matmul(input({2, 3}, dtype), input({3, 4}, dtype), Precision::Highest))
        .count(Op::Matmul);
  };
  EXPECT(products(DType::S64) == 0 && products(DType::S32) == 1);
}

TEST(long_rows_are_cut_one_by_one) {
  const After after("separate-long-rows", reshape(input({1 << 20}), {4, 1 << 18}));
  EXPECT(after.result().op == Op::Concat && after.count(Op::Slice) == 4);
}

TEST(groups_of_the_batch_move_to_the_channels) {
  const After after("group-by-channels", convolution(2));
  EXPECT(after.result().as<attr::Convolve>().channel_groups == 2 &&
         after.result().as<attr::Convolve>().batch_groups == 1);
}

TEST(the_convolution_kernel_takes_a_bias_and_a_relu) {
  const Value y = convolution();
  EXPECT(After("call-convolution-kernel", maximum(y + broadcast(input({4}), y.shape(), {1}), 0))
             .result()
             .op == Op::Kernel);
}

TEST(kernels_take_large_products_sorts_and_attention) {
  const auto product = [](int64_t size) {
    return matmul(input({size, size}), input({size, size}), Precision::Highest);
  };
  EXPECT(After("call-kernels", product(64)).result().op == Op::Kernel);
  EXPECT(After("call-kernels", product(4)).result().op == Op::Matmul);
  const Sorted sorted = sort(input({100}), 0, false);
  EXPECT(After("call-kernels", sorted.values + convert(sorted.indices, DType::F32))
             .count(Op::Kernel) == 1);
  EXPECT(After("call-attention-kernels", attention(32)[0]).count(Op::Attention) == 0);
}

TEST(a_kernel_takes_a_long_reduction_of_what_is_stored) {
  const auto kernels = [](const Value& x) {
    return After("call-kernels", sum(x, {0, 2})).count(Op::Kernel);
  };
  EXPECT(kernels(input({3, 5, 100})) == 1 && kernels(input({3, 5, 8})) == 0);
  EXPECT(kernels(broadcast(input({5}), {3, 5, 100}, {1})) == 0);
}

TEST(large_weights_go_first_in_a_product_of_few_rows) {
  const auto barriers = [](int64_t rows) {
    const Value weights = swap_last_axes(input({512, 256}));
    return After("put-weights-first", matmul(input({rows, 256}), weights, Precision::Highest))
        .count(Op::Barrier);
  };
  EXPECT(barriers(16) == 1 && barriers(1) == 0 && barriers(512) == 0);
}

TEST(a_product_of_narrow_floats_is_widened) {
  const Value x = input({1, 3, 3}, DType::BF16);
  EXPECT(After("widen-products", matmul(x, x, Precision::Highest)).count(Op::Convert) == 2);
}

TEST(a_vector_is_stored_before_a_narrow_matrix_is_multiplied_by_it) {
  const auto barriers = [](const Dims& left, const Dims& right) {
    const Value a = abs(input(left, DType::BF16)), b = abs(input(right, DType::BF16));
    return After("widen-products", matmul(a, b, Precision::Highest)).count(Op::Barrier);
  };
  EXPECT(barriers({1, 8}, {8, 32}) == 1 && barriers({32, 8}, {8, 1}) == 1);
  EXPECT(barriers({2, 8}, {8, 32}) == 0 && barriers({1, 8}, {8, 4}) == 0);
}

TEST(only_a_float32_is_made_odd_on_its_way_to_float8) {
  const auto casts = [](DType from) {
    return After("round-to-float8-once", convert(input({4}, from), DType::F8E5M2))
        .count(Op::Bitcast);
  };
  EXPECT(casts(DType::F32) == 2 && casts(DType::BF16) == 0);
}

TEST(a_foreign_function_gets_its_own_sizes) {
  const Values results =
      call(std::make_shared<Foreign>(), {input({16})}, {{DType::F32, {16}}}, {{9}, {9}});
  const After after("expand-calls", results[0]);
  EXPECT(after.largest(Op::Call) == 9 && after.count(Op::Concat) == 1);
}

TEST(the_extreme_of_a_long_row_is_found_in_lanes) {
  const Value x = input({4, 5000});
  EXPECT(After("fold-rows-into-lanes", amax(x, {1})).count(Op::Reduce) == 3);
  EXPECT(After("fold-rows-into-lanes", amax(x, {0})).count(Op::Reduce) == 1);
  EXPECT(After("fold-rows-into-lanes", sum(x, {1})).count(Op::Reduce) == 1);
}

TEST(a_long_chain_gets_barriers) {
  Value x = input({4});
  for (int i = 0; i < 200; ++i) x = abs(x);
  EXPECT(After("limit-fusion", x).count(Op::Barrier) == 2);
}

TEST(an_update_is_kept_apart_from_its_part) {
  const Value x = input({8});
  EXPECT(After("separate-updates", dynamic_update(x, narrow(x, 0, 0, 4), {constant(2, DType::S32)}))
             .count(Op::Barrier) == 2);
}

TEST(a_gpu_convolves_narrow_floats_as_they_are) {
  const Value y = convolve(input({2, 3, 8}, DType::BF16), input({4, 3, 3}, DType::BF16),
                           {{.size = 3}}, Precision::Default, 1);
  EXPECT(After("narrow-convolutions", y).result().operands[0].dtype() == DType::BF16);
}

TEST(what_libtpu_refuses_is_caught_unless_its_pass_has_run) {
  const auto reduced = [](Op combiner, DType dtype) {
    return exchange({Collective::Kind::AllReduce, combiner, 0, 2, {0, 1}}, input({4}, dtype));
  };
  const Value longs = input({4, 4}, DType::S64);
  const std::vector<std::pair<std::string_view, Value>> planted{
      {"expand-long-products", matmul(longs, longs, Precision::Default)},
      {"expand-log-scans", scan(Op::LogAddExp, input({64}), 0)},
      {"expand-collectives", reduced(Op::Add, DType::F64)},
      {"expand-collectives", reduced(Op::Mul, DType::F32)},
      {"separate-long-rows", reshape(input({1 << 20}), {2, 1 << 19})}};
  const auto refusal = [](const Value& x) {
    return testing::error_of([&] { platform::require_libtpu_accepts({.results = {x}}); });
  };
  for (const auto& [pass, value] : planted) {
    EXPECT(testing::contains(refusal(value), "libtpu is known not to compile"));
    EXPECT(refusal(Value(&After(pass, value).result())).empty());
  }
}

TEST(every_pass_was_tested_above) {
  for (const lower::Pass& pass : passes_of_all_platforms())
    TPU_REQUIRE(tested.contains(pass.name), pass.name, " has no test");
}

}  // namespace
