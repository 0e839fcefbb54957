#include <vector>

#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/vector/formats.h"
#include "platform/cpu/kernels/vector/tile.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

// Consecutive tokens of one request, and the key heads that one thread takes of them.
struct Task {
  int64_t request, row, rows, position, key_head, key_heads;
};

int64_t oldest_key(const PagedAttention& a, int64_t position) {
  return std::max<int64_t>(position + 1 - a.window, 0);
}

// Walks over a request's tokens, and says where the key of each starts among the pages.
class Keys {
 public:
  Keys(const PagedAttention& a, int64_t request, int64_t position)
      : a_(a),
        page_(a.table + request * a.table_width + position / a.page_size),
        token_(position % a.page_size) {}

  int64_t next() {
    if (token_ == a_.page_size) {
      token_ = 0;
      ++page_;
    }
    const int64_t page = std::clamp<int64_t>(*page_, 0, a_.page_count - 1);
    return (2 * page * a_.page_size + token_++) * a_.key_heads * a_.depth;
  }

 private:
  const PagedAttention& a_;
  const int32_t* page_;
  int64_t token_;
};

int64_t from_key_to_value(const PagedAttention& a) { return a.page_size * a.key_heads * a.depth; }

Floats tanh(Floats x) {
  const Floats size = x < 0 ? -x : x, decayed = exp_of_negative(-2 * size), square = x * x;
  const Floats far = (1 - decayed) / (1 + decayed);
  const Floats near = x + x * square * (-1.F / 3 + square * (2.F / 15 - square * (17.F / 315)));
  return size < 0.125F ? near : x < 0 ? -far : far;
}

// Turns products with the keys into weights, and gives the inverse of their sum. Of `count`, in
// whole vectors, those from `low` to `high` are visible.
[[gnu::flatten]] float weigh(const PagedAttention& a, int64_t head, float* scores, int64_t count,
                             int64_t low, int64_t high) {
  const float sink = a.sinks == nullptr ? -INFINITY : a.sinks[head];
  Floats peaks = splat(sink);
  for (int32_t i = 0; i < count; i += kLanes) {
    Floats x = load(scores + i) * a.scale;
    if (a.soft_cap != 0) x = a.soft_cap * tanh(x / a.soft_cap);
    const Ints at = lane_numbers() + i;
    x = (at >= static_cast<int32_t>(low)) & (at < static_cast<int32_t>(high)) ? x
                                                                              : splat(-INFINITY);
    peaks = x > peaks ? x : peaks;
    store(scores + i, x);
  }
  float peak = -INFINITY;
  unroll<kLanes>([&](int i) { peak = std::max(peak, peaks[i]); });
  if (peak == -INFINITY) peak = 0;
  Floats totals{};
  for (int32_t i = 0; i < count; i += kLanes) {
    const Floats weights = exp_of_negative(load(scores + i) - peak);
    totals += weights;
    store(scores + i, weights);
  }
  const float total = add_lanes(std::array{totals})[0] + exp_of_negative(splat(sink - peak))[0];
  return total == 0 ? 1 : 1 / total;
}

void write_scaled(const float* sums, int64_t count, float factor, float* result) {
  for (int64_t i = 0; i < count; i += kLanes)
    store(result + i, load(sums + i, first_lanes(count - i)) * factor, first_lanes(count - i));
}

// One token against its keys where they lie, a vector's worth of keys at a time.
template <class Element>
class Decoder {
 public:
  Decoder(const PagedAttention& a, const Task& task, const Element* pages)
      : a_(a),
        task_(task),
        group_(a.heads / a.key_heads),
        heads_(task.key_heads * group_),
        oldest_(oldest_key(a, task.position)),
        count_(task.position + 1 - oldest_),
        stride_(round_up(count_, kLanes)),
        pages_(pages + task.key_head * a.depth),
        scores_(heads_ * stride_) {}

  [[gnu::flatten]] void run() const {
    const int64_t first_head = task_.key_head * group_;
    const int64_t start = (task_.row * a_.heads + first_head) * a_.depth;
    each_batch(pages_, [&](const Batch& keys, int64_t head, int64_t at, float* scores) {
      std::array<Floats, kLanes> sums{};
      each_vector([&](int64_t d, auto... lanes) {
        const Floats query = load(a_.query + start + head * a_.depth + d, lanes...);
        unroll<kLanes>([&](int i) { sums[i] += query * load(keys[i] + at + d, lanes...); });
      });
      store(scores, add_lanes(sums));
    });
    const Scratch factors(heads_);
    for (int64_t head = 0; head < heads_; ++head) {
      factors.data()[head] =
          weigh(a_, first_head + head, scores_.data() + head * stride_, stride_, 0, count_);
    }
    each_batch(pages_ + from_key_to_value(a_),
               [&](const Batch& values, int64_t head, int64_t at, const float* weights) {
                 float* result = a_.result + start + head * a_.depth;
                 each_vector([&](int64_t d, auto... lanes) {
                   std::array<Floats, 2> sums{};
                   unroll<kLanes>([&](int i) {
                     sums[i % 2] += weights[i] * load(values[i] + at + d, lanes...);
                   });
                   const Floats mixed = (sums[0] + sums[1]) * factors.data()[head];
                   store(result + d, load(result + d, lanes...) + mixed, lanes...);
                 });
               });
  }

 private:
  using Batch = std::array<const Element*, kLanes>;

  void each_vector(const auto& visit) const {
    int64_t d = 0;
    for (; d + kLanes <= a_.depth; d += kLanes) visit(d);
    if (d < a_.depth) visit(d, first_lanes(a_.depth - d));
  }

  // Calls visit for each batch of tokens and each query head, with where that head's part of a
  // token starts, and with its scores for the batch. A short batch repeats its last token.
  void each_batch(const Element* first, const auto& visit) const {
    Keys keys(a_, task_.request, oldest_);
    Batch now{}, next{};
    const auto find = [&](int64_t done) {
      for (int64_t i = 0; done < count_ && i < kLanes; ++i)
        next[i] = done + i < count_ ? first + keys.next() : next[i - 1];
    };
    find(0);
    for (int64_t done = 0; done < count_; done += kLanes) {
      now = next;
      find(done + kLanes);
      for (int64_t key_head = 0, head = 0; key_head < task_.key_heads; ++key_head) {
        const int64_t at = key_head * a_.depth;
        for (int64_t d = 0; d < a_.depth; d += 64 / sizeof(Element))
          unroll<kLanes>([&](int i) { __builtin_prefetch(next[i] + at + d); });
        for (int64_t member = 0; member < group_; ++member, ++head)
          visit(now, head, at, scores_.data() + head * stride_ + done);
      }
    }
  }

  const PagedAttention& a_;
  const Task& task_;
  int64_t group_, heads_, oldest_, count_, stride_;
  const Element* pages_;
  Scratch scores_;
};

// Several tokens of one key head. Its keys and values are first copied into panels.
void attend_many(const PagedAttention& a, const Task& task) {
  const int64_t group = a.heads / a.key_heads, oldest = oldest_key(a, task.position);
  const int64_t count = task.position + task.rows - oldest;
  const int64_t score_stride = round_up(count, kPanelColumns);
  const int64_t sum_stride = round_up(a.depth, kPanelColumns);
  const Scratch key_room(Panels::floats(a.depth, count)),
      value_room(Panels::floats(count, a.depth));
  const Scratch scores(kStripRows * score_stride), sums(kStripRows * sum_stride);
  const Scratch staged(2 * kLanes * a.depth);
  const Panels keys{key_room.data(), a.depth, count}, values{value_room.data(), count, a.depth};
  Keys places(a, task.request, oldest);
  for (int64_t done = 0; done < count; done += kLanes) {
    const int64_t batch = std::min(kLanes, count - done);
    float* const staged_values = staged.data() + kLanes * a.depth;
    for (int64_t i = 0; i < batch; ++i) {
      const Elements key = a.pages.advanced(places.next() + task.key_head * a.depth);
      copy(key, a.depth, staged.data() + i * a.depth);
      copy(key.advanced(from_key_to_value(a)), a.depth, staged_values + i * a.depth);
    }
    Panels{keys.at(0, done), a.depth, batch}.fill({staged.data(), a.depth, false, true});
    for (int64_t d = 0; d < a.depth; d += kPanelColumns) {
      Panels{values.at(done, d), batch, std::min(kPanelColumns, a.depth - d)}.fill(
          {staged_values + d, a.depth});
    }
  }

  for (int64_t top = 0; top < task.rows; top += kStripRows) {
    const int64_t rows = std::min(kStripRows, task.rows - top), position = task.position + top;
    const int64_t low = (oldest_key(a, position) - oldest) / kPanelColumns * kPanelColumns;
    const int64_t high = position + rows - oldest;
    const Panels seen{values.at(low, 0), count, a.depth};
    for (int64_t head = task.key_head * group; head < (task.key_head + 1) * group; ++head) {
      const int64_t start = ((task.row + top) * a.heads + head) * a.depth;
      const Strip queries{a.query + start, rows, a.heads * a.depth, 1};
      for (int64_t column = low; column < high; column += kPanelColumns)
        multiply_tile(queries, keys, column, a.depth, {scores.data(), score_stride});
      std::array<float, kStripRows> factors{};
      for (int64_t r = 0; r < rows; ++r) {
        factors[r] =
            weigh(a, head, scores.data() + r * score_stride + low, high - low,
                  oldest_key(a, position + r) - oldest - low, position + r + 1 - oldest - low);
      }
      const Strip weights{scores.data() + low, rows, score_stride, 1};
      for (int64_t column = 0; column < a.depth; column += kPanelColumns)
        multiply_tile(weights, seen, column, high - low, {sums.data(), sum_stride});
      for (int64_t r = 0; r < rows; ++r) {
        write_scaled(sums.data() + r * sum_stride, a.depth, factors[r],
                     a.result + start + r * queries.row_stride);
      }
    }
  }
}

}  // namespace

void attend_to_pages(const PagedAttention& a) {
  constexpr int64_t kLeastSharedWork = 1 << 16, kMostRows = 128;
  std::fill_n(a.result, a.rows * a.heads * a.depth, 0);
  // With few rows, the threads share the heads.
  const int64_t heads = a.rows < 2 * thread_count() ? 1 : a.key_heads;
  std::vector<Task> tasks;
  int64_t work = 0;
  for (int64_t request = 0, start = 0; request < std::ssize(a.ends); ++request) {
    const int64_t end = std::clamp<int64_t>(a.ends[request], start, a.rows);
    const int64_t length = std::clamp<int64_t>(a.lengths[request], 0, a.table_width * a.page_size);
    const int64_t step = end - start < kStripRows ? 1 : kMostRows;
    for (int64_t row = std::max(start, end - length); row < end; row += step) {
      const int64_t rows = std::min(step, end - row), share = rows == 1 ? heads : 1;
      for (int64_t head = 0; head < a.key_heads; head += share)
        tasks.push_back({request, row, rows, length - end + row, head, share});
    }
    work += (end - start) * std::min(length, a.window) * a.heads * a.depth;
    start = end;
  }
  // The longest come first, so that the threads end together.
  std::ranges::sort(tasks, std::greater(), [](const Task& task) {
    return task.rows * task.key_heads * (task.position + task.rows);
  });
  const auto attend_task = [&](int64_t i) {
    if (tasks[i].rows > 1) return attend_many(a, tasks[i]);
    with_floats(a.pages, [&](const auto* pages) { Decoder(a, tasks[i], pages).run(); });
  };
  parallel_for(std::ssize(tasks), attend_task, work >= kLeastSharedWork);
}

}  // namespace tpu::cpu_kernels::TPU_ISA
