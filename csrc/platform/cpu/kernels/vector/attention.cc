#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/vector/attention_row.h"
#include "platform/cpu/kernels/vector/tile.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

// Turns the first `count` products of a query with the keys into weights, and gives the inverse of
// their sum before dropout. A query that may attend to nothing gets zeros.
[[gnu::flatten]] float weigh(const Attention& a, const Query& query, float* scores, int64_t count) {
  const Row row(a, query);
  Floats peaks = splat(-INFINITY);
  for (int32_t i = 0; i < count; i += kLanes) {
    const Lanes lanes = first_lanes(count - i);
    const Floats x = row.scores(load(scores + i, lanes), i, lanes);
    peaks = x > peaks ? x : peaks;
    store(scores + i, x, lanes);
  }
  float peak = -INFINITY;
  unroll<kLanes>([&](int i) { peak = std::max(peak, peaks[i]); });
  if (peak == -INFINITY) peak = 0;
  Floats totals{};
  for (int32_t i = 0; i < count; i += kLanes) {
    const Lanes lanes = first_lanes(count - i);
    const Floats weights = exp_of_negative(load(scores + i, lanes) - peak);
    totals += row.is_visible(i) ? weights : Floats{};
    store(scores + i, a.dropout ? weights * row.dropout_factors(i) : weights, lanes);
  }
  float total = add_lanes(std::array{totals})[0];
  if (total == 0) total = 1;
  if (a.log_sum_exp != nullptr) a.log_sum_exp[row_number(a, query)] = peak + std::log(total);
  return 1 / total;
}

void write_result(const Attention& a, const Query& query, const float* sums, float factor) {
  float* result =
      a.result + ((query.batch * a.length + query.position) * a.heads + query.head) * a.value_depth;
  for (int64_t i = 0; i < a.value_depth; i += kLanes) {
    const Lanes lanes = first_lanes(a.value_depth - i);
    store(result + i, load(sums + i, lanes) * factor, lanes);
  }
}

// All the queries that share a key head are the rows of one product, with the keys where they lie.
void attend_few(const Attention& a, int64_t batch, int64_t key_head) {
  const int64_t heads = a.heads / a.key_heads, rows = heads * a.length;
  const auto query_of = [&](int64_t row) {
    return Query{batch, key_head * heads + row / a.length, row % a.length};
  };
  const Scratch queries(rows * a.depth), scores(rows * a.key_count), sums(rows * a.value_depth);
  const Scratch factors(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const Query query = query_of(row);
    with_elements(a.query.of(batch, query.head).from(query.position, 0), [&](const auto* elements) {
      copy(elements, a.depth, queries.data() + row * a.depth);
    });
  }
  multiply({{queries.data(), a.depth},
            transposed(a.key.of(batch, key_head)),
            scores.data(),
            rows,
            a.depth,
            a.key_count});
  for (int64_t row = 0; row < rows; ++row)
    factors.data()[row] = weigh(a, query_of(row), scores.data() + row * a.key_count, a.key_count);
  multiply({{scores.data(), a.key_count},
            a.value.of(batch, key_head),
            sums.data(),
            rows,
            a.key_count,
            a.value_depth});
  for (int64_t row = 0; row < rows; ++row)
    write_result(a, query_of(row), sums.data() + row * a.value_depth, factors.data()[row]);
}

// Every `step`th strip of queries, from strip `first` on. Their scores never leave the cache.
void attend_many(const Attention& a, int64_t batch, int64_t key_head, int64_t first, int64_t step) {
  const int64_t heads = a.heads / a.key_heads;
  const int64_t score_stride = round_up(a.key_count, kPanelColumns);
  const int64_t sum_stride = round_up(a.value_depth, kPanelColumns);
  const Scratch key_room(Panels::floats(a.depth, a.key_count));
  const Scratch value_room(Panels::floats(a.key_count, a.value_depth));
  const Scratch strip_room(Strip::floats(a.depth));
  const Scratch scores(kStripRows * score_stride), sums(kStripRows * sum_stride);
  const Panels keys{key_room.data(), a.depth, a.key_count};
  const Panels values{value_room.data(), a.key_count, a.value_depth};
  keys.fill(transposed(a.key.of(batch, key_head)));
  values.fill(a.value.of(batch, key_head));

  for (int64_t head = key_head * heads; head < (key_head + 1) * heads; ++head) {
    for (int64_t top = first * kStripRows; top < a.length; top += step * kStripRows) {
      const int64_t rows = std::min(kStripRows, a.length - top);
      const int64_t count = visible_keys(a, top + rows - 1);
      const Strip queries =
          Strip::of(a.query.of(batch, head).from(top, 0), rows, a.depth, strip_room.data());
      for (int64_t column = 0; column < count; column += kPanelColumns)
        multiply_tile(queries, keys, column, a.depth, {scores.data(), score_stride});
      std::array<float, kStripRows> factors{};
      for (int64_t r = 0; r < rows; ++r)
        factors[r] = weigh(a, {batch, head, top + r}, scores.data() + r * score_stride, count);
      const Strip weights{scores.data(), rows, score_stride, 1};
      for (int64_t column = 0; column < a.value_depth; column += kPanelColumns)
        multiply_tile(weights, values, column, count, {sums.data(), sum_stride});
      for (int64_t r = 0; r < rows; ++r)
        write_result(a, {batch, head, top + r}, sums.data() + r * sum_stride, factors[r]);
    }
  }
}

}  // namespace

void attend(const Attention& a) {
  constexpr int64_t kLeastSharedWork = 1 << 17;
  const int64_t groups = a.batch * a.key_heads;
  const bool worth_sharing =
      a.batch * a.heads * a.length * a.key_count * a.depth >= kLeastSharedWork;
  const bool few = a.length < kStripRows;
  const int64_t parts = few || groups >= 4 * thread_count() ? 1 : thread_count();
  const auto attend_part = [&](int64_t task) {
    const int64_t batch = task / parts / a.key_heads, key_head = task / parts % a.key_heads;
    few ? attend_few(a, batch, key_head) : attend_many(a, batch, key_head, task % parts, parts);
  };
  parallel_for(groups * parts, attend_part, worth_sharing);
}

}  // namespace tpu::cpu_kernels::TPU_ISA
