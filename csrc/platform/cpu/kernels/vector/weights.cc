#include "platform/cpu/kernels/vector/weights.h"

#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

// A block of the panels takes half of an L2 cache of the size that goes with the instruction set.
constexpr int64_t kBlockFloats = kLanes == 16 ? 1 << 17 : 1 << 16;
constexpr int64_t kMostOutputs = 256;

// Rows of memory that are fetched while a tile is computed.
struct Ahead {
  const char* data;
  int64_t stride, element;
};

template <int kVectors, bool kPairs>
[[gnu::flatten]] void tile(const Strip& strip, const float* panel, int64_t depth, const Sums& sums,
                           Ahead ahead) {
  constexpr int64_t kTurn = 16 / kStripRows;
  std::array<const float*, kStripRows> rows;
  std::array<std::array<Floats, kVectors>, kStripRows> totals{};
  unroll<kStripRows>([&](int r) {
    rows[r] = strip.data + std::min<int64_t>(r, strip.rows - 1) * strip.row_stride;
  });
  const auto add = [&](int64_t k) {
    std::array<Floats, kVectors> right;
    unroll<kVectors>([&](int v) { right[v] = load(panel + k * kPanelColumns + v * kLanes); });
    unroll<kStripRows>([&](int r) {
      const Floats left = splat(rows[r][k]);
      unroll<kVectors>(
          [&](int v) { totals[r][v] = multiply_add<kPairs>(left, right[v], totals[r][v]); });
    });
  };
  int64_t k = 0;
  for (; k + 16 <= depth; ahead.data += 16 * ahead.element) {
    for (const char* line = ahead.data; line != ahead.data + kStripRows * ahead.stride;
         line += ahead.stride, k += kTurn) {
      __builtin_prefetch(line, 0, 2);
      unroll<kTurn>([&](int i) { add(k + i); });
    }
  }
  for (; k < depth; ++k) add(k);
  unroll<kStripRows>([&](int r) {
    unroll<kVectors>([&](int v) {
      float* place = sums.data + r * sums.stride + v * kLanes;
      store(place, sums.started ? load(place) + totals[r][v] : totals[r][v]);
    });
  });
}

// At most kMostRows rows.
class Multiplier {
 public:
  Multiplier(const Product& p, const Strips& strips, bool pairs)
      : p_(p),
        strips_(strips),
        pairs_(pairs),
        vectors_(divide_up(p.rows, kLanes)),
        panels_(divide_up(vectors_, kPanelVectors)),
        step_(round_up(divide_up(p.depth, divide_up(p.depth * vectors_ * kLanes, kBlockFloats)),
                       kDepthUnit)),
        room_(panels_ * p.depth * kPanelColumns) {}

  void run() const {
    constexpr int64_t kLeastSharedFloats = 1 << 15, kTasksOfAThread = 4;
    const auto fill = [&](int64_t i) {
      const int64_t first = first_vector(i) * kLanes;
      const Matrix rows = p_.a.from(first, 0);
      Panels{panel(i, 0), p_.depth, std::min(first_vector(i + 1) * kLanes, p_.rows) - first}.fill(
          {rows.data, rows.stride, rows.bfloat16, true});
    };
    parallel_for(panels_, fill, p_.rows * p_.depth >= kLeastSharedFloats);
    const int64_t units = divide_up(p_.columns, kLanes);
    const int64_t tasks =
        round_up(divide_up(p_.columns, kMostOutputs), kTasksOfAThread * thread_count());
    parallel_for(tasks, [&](int64_t task) {
      multiply(units * task / tasks * kLanes,
               std::min(units * (task + 1) / tasks * kLanes, p_.columns));
    });
  }

 private:
  // The panels are nearly equally wide, since a narrow one is slow.
  int64_t first_vector(int64_t panel) const { return vectors_ * panel / panels_; }
  float* panel(int64_t i, int64_t k) const {
    return room_.data() + (i * p_.depth + k) * kPanelColumns;
  }

  void multiply(int64_t first, int64_t last) const {
    constexpr bool kPairs = kLanes == 16;
    static constexpr std::array kTiles = {tile<1, false>,  tile<2, false>,  tile<3, false>,
                                          tile<1, kPairs>, tile<2, kPairs>, tile<3, kPairs>};
    const int64_t stride = vectors_ * kLanes;
    const Scratch sums(round_up(last - first, kLanes) * stride), strip_room(Strip::floats(step_));
    for (int64_t k = 0; k < p_.depth; k += step_) {
      const int64_t depth = std::min(step_, p_.depth - k);
      for (int64_t output = first; output < last; output += kStripRows) {
        const Strip strip =
            strips_(output, std::min(kStripRows, last - output), k, depth, strip_room.data());
        Ahead ahead{reinterpret_cast<const char*>(strip.data), 1, 0};
        if (p_.b.data != nullptr) {
          const int64_t element = p_.b.bfloat16 ? 2 : 4;
          const bool wraps = output + kStripRows >= last && k + step_ < p_.depth;
          const Matrix next =
              wraps ? p_.b.from(k + step_, first) : p_.b.from(k, output + kStripRows);
          ahead = {static_cast<const char*>(next.data), next.stride * element, element};
        }
        for (int64_t i = 0; i < panels_; ++i) {
          const int64_t vector = first_vector(i), count = first_vector(i + 1) - vector;
          kTiles[(pairs_ ? kPanelVectors : 0) + count - 1](
              strip, panel(i, k), depth,
              {sums.data() + (output - first) * stride + vector * kLanes, stride, k > 0}, ahead);
        }
      }
    }
    for (int64_t output = first; output < last; output += kLanes)
      write_transposed(sums.data() + (output - first) * stride, output, first_lanes(last - output));
  }

  [[gnu::flatten]] void write_transposed(const float* sums, int64_t output, Lanes lanes) const {
    for (int64_t row = 0; row < p_.rows; row += kLanes) {
      std::array<Floats, kLanes> square;
      unroll<kLanes>([&](int i) { square[i] = load(sums + i * vectors_ * kLanes + row); });
      transpose(square);
      unroll<kLanes>([&](int i) {
        if (row + i < p_.rows) store(p_.result + (row + i) * p_.columns + output, square[i], lanes);
      });
    }
  }

  const Product& p_;
  const Strips& strips_;
  bool pairs_;
  int64_t vectors_, panels_, step_;
  Scratch room_;
};

}  // namespace

void multiply_by_weights(const Product& product, const Strips& strips, bool pairs) {
  const int64_t rows =
      round_up(divide_up(product.rows, divide_up(product.rows, kMostRows)), kLanes);
  for (int64_t first = 0; first < product.rows; first += rows) {
    Product part = product;
    part.a = product.a.from(first, 0);
    part.result += first * product.columns;
    part.rows = std::min(rows, product.rows - first);
    Multiplier(part, strips, pairs).run();
  }
}

}  // namespace tpu::cpu_kernels::TPU_ISA
