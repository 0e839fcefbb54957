// A long axis is reduced in chunks, whose results are reduced in turn. That keeps the rounding of
// a sum small, and the order of its terms the same for any number of threads.
#include <limits>

#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/vector/kernels.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

auto is_nan(auto x) { return x != x; }  // NOLINT(misc-redundant-expression)

// Each takes vectors or single numbers. NaN beats all.
struct Sum {
  template <class T>
  static constexpr T kIdentity = 0;
  static auto combine(auto a, auto b) { return a + b; }
};
struct Most {
  template <class T>
  static constexpr T kIdentity =
      std::is_integral_v<T> ? std::numeric_limits<T>::min() : -std::numeric_limits<T>::infinity();
  static auto combine(auto a, auto b) { return (a > b) | is_nan(a) ? a : b; }
};
struct Least {
  template <class T>
  static constexpr T kIdentity =
      std::is_integral_v<T> ? std::numeric_limits<T>::max() : std::numeric_limits<T>::infinity();
  static auto combine(auto a, auto b) { return (a < b) | is_nan(a) ? a : b; }
};

template <class Combiner, class T>
class Reducer {
 public:
  static void run(const T* x, int64_t outer, int64_t length, int64_t inner, T* result) {
    constexpr int64_t kTaskElements = 1 << 15, kMostColumns = 1024;
    const int64_t chunk = inner == 1 ? 128 * kLanes : 64, chunks = divide_up(length, chunk);
    const int64_t across = divide_up(inner, kMostColumns), pieces = outer * chunks * across;
    const Scratch room(chunks > 1 ? outer * chunks * inner : 0);
    T* partial = chunks > 1 ? reinterpret_cast<T*>(room.data()) : result;
    const int64_t count = kTaskElements / (std::min(length, chunk) * inner / across + 1) + 1;
    const auto reduce_pieces = [&](int64_t task) {
      for (int64_t piece = task * count; piece < std::min(pieces, (task + 1) * count); ++piece) {
        const int64_t number = piece / across, column = piece % across * kMostColumns;
        const int64_t first = number % chunks * chunk, rows = std::min(chunk, length - first);
        const T* from = x + (number / chunks * length + first) * inner + column;
        T* to = partial + number * inner + column;
        inner == 1 ? void(*to = along(from, rows))
                   : down(from, rows, inner, std::min(kMostColumns, inner - column), to);
      }
    };
    parallel_for(divide_up(pieces, count), reduce_pieces, pieces >= 4 * count);
    if (chunks > 1) run(partial, outer, chunks, inner, result);
  }

 private:
  using Vector = std::conditional_t<std::is_same_v<T, float>, Floats, Ints>;
  static constexpr T kIdentity = Combiner::template kIdentity<T>;

  static Vector vector_at(const T* x) {
    Vector vector;
    std::memcpy(&vector, x, sizeof vector);
    return vector;
  }

  [[gnu::flatten]] static T along(const T* x, int64_t count) {
    std::array<Vector, 4> totals;
    totals.fill(Vector{} + kIdentity);
    int64_t i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
      unroll<4>(
          [&](int v) { totals[v] = Combiner::combine(totals[v], vector_at(x + i + v * kLanes)); });
    }
    Vector lanes = Combiner::combine(Combiner::combine(totals[0], totals[1]),
                                     Combiner::combine(totals[2], totals[3]));
    for (; i + kLanes <= count; i += kLanes) lanes = Combiner::combine(lanes, vector_at(x + i));
    unroll<std::countr_zero(uint64_t{kLanes})>([&](int /*level*/) {
      const auto bits = reinterpret_cast<Floats>(lanes);
      lanes = Combiner::combine(reinterpret_cast<Vector>(evens(bits, bits)),
                                reinterpret_cast<Vector>(odds(bits, bits)));
    });
    T total = lanes[0];
    for (; i < count; ++i) total = Combiner::combine(total, x[i]);
    return total;
  }

  // A few rows at a time, since more streams of memory would not be fetched ahead.
  static void down(const T* x, int64_t rows, int64_t stride, int64_t columns, T* totals) {
    constexpr int64_t kRows = 8;
    std::fill_n(totals, columns, kIdentity);
    for (; rows > 0; rows -= kRows, x += kRows * stride) {
      const auto add_rows = [&](int64_t column, auto read) {
        auto total = read(x + column);
        for (int64_t r = 1; r < std::min(rows, kRows); ++r)
          total = Combiner::combine(total, read(x + r * stride + column));
        total = Combiner::combine(total, read(totals + column));
        std::memcpy(totals + column, &total, sizeof total);
      };
      int64_t column = 0;
      for (; column + kLanes <= columns; column += kLanes)
        add_rows(column, [](const T* at) { return vector_at(at); });
      for (; column < columns; ++column) add_rows(column, [](const T* at) { return *at; });
    }
  }
};

template <class Combiner, class T>
void reduce_with(const Reduction& r) {
  Reducer<Combiner, T>::run(static_cast<const T*>(r.x), r.outer, r.length, r.inner,
                            static_cast<T*>(r.result));
}

}  // namespace

void reduce(const Reduction& r) {
  if (r.combiner == ir::Op::Add) return reduce_with<Sum, float>(r);
  if (r.dtype == ir::DType::F32)
    return r.combiner == ir::Op::Max ? reduce_with<Most, float>(r) : reduce_with<Least, float>(r);
  r.combiner == ir::Op::Max ? reduce_with<Most, int32_t>(r) : reduce_with<Least, int32_t>(r);
}

}  // namespace tpu::cpu_kernels::TPU_ISA
