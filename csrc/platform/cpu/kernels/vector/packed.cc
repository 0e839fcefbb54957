// Products with quantised weights, which are unpacked in registers or a few rows at a time.
//
// A *step* is one vector of words. Shifting it gives vectors with the first code of each word, then
// the second, and so on. Rather than put those back in order, the kernel shuffles the rows of `x`
// to match. All the codes of a lane share a scale, so a step needs one vector of scales.
#include <vector>

#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/vector/formats.h"
#include "platform/cpu/kernels/vector/weights.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

// Lane i is lane `index[i]` of `x`, counted modulo kLanes.
Floats pick(Floats x, Ints index) {
#ifdef __AVX512F__
  return _mm512_maskz_permutexvar_ps(-1, reinterpret_cast<__m512i>(index), x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, reinterpret_cast<__m256i>(index));
#else
  Floats picked{};
  unroll<kLanes>([&](int i) { picked[i] = x[index[i] & (kLanes - 1)]; });
  return picked;
#endif
}

// Two bfloat16 in each lane. Halves round away from zero.
Floats pair_of(Floats first, Floats second) {
  const auto rounded = [](Floats x) { return reinterpret_cast<Words>(x) + 0x8000; };
  return reinterpret_cast<Floats>(rounded(first) >> 16 | (rounded(second) & 0xffff0000));
}

using Shorts [[gnu::vector_size(4 * kLanes)]] = uint16_t;

// Only where pairs are multiplied.
Shorts pick(Shorts x, [[maybe_unused]] Shorts index) {
#ifdef __AVX512F__
  x = reinterpret_cast<Shorts>(_mm512_maskz_permutexvar_epi16(-1, reinterpret_cast<__m512i>(index),
                                                              reinterpret_cast<__m512i>(x)));
#endif
  return x;
}

// How the rows of `x` are held and multiplied.
enum class Form : uint8_t {
  Floats,
  // Two bfloat16 in each lane.
  Pairs,
  // Two 16-bit integers in each lane, for AVX2, which has no product of pairs. The numbers that
  // meet one word share a unit of at most 2^-14 of their greatest, far finer than their own 8 bits.
  Fixed
};

[[maybe_unused]] Ints multiply_shorts(Ints a, [[maybe_unused]] Ints b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  a = reinterpret_cast<Ints>(
      _mm256_madd_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
#endif
  return a;
}

// Stores half as many vectors, and then their unit. That is NaN if a number is not finite.
template <size_t kCount>
void store_fixed(const std::array<Floats, kCount>& vectors, float* destination) {
  constexpr int32_t kExponent = 255 << 23, kLeast = 27 << 23;
  constexpr float kRounder = 0x1.8p23F;
  Ints top = Ints{} + kLeast;
  for (const Floats x : vectors) {
    const Ints exponent = reinterpret_cast<Ints>(x) & kExponent;
    top = exponent > top ? exponent : top;
  }
  const Floats unit = top == kExponent ? splat(NAN) : reinterpret_cast<Floats>(top) * 0x1p-14F;
  const Floats inverse = 1 / unit;
  const auto units = [&](int i) {
    return reinterpret_cast<Words>(vectors[i] * inverse + kRounder);
  };
  unroll<kCount / 2>([&](int i) {
    store(destination + i * kLanes,
          reinterpret_cast<Floats>((units(i) & 0xffff) | units(i + kCount / 2) << 16));
  });
  store(destination + kCount / 2 * kLanes, unit);
}

// Each of these gives the numbers of the codes at one place of the words. Its `pairs` are those at
// that place of each half of the words, as bfloat16.

template <int kBits>
struct Integers {
  static constexpr int kCodes = 32 / kBits;
  // The highest bit of each code, if they are unsigned.
  uint32_t flipped;

  Floats operator()(Ints words, int place) const {
    words ^= static_cast<int32_t>(flipped);
    return __builtin_convertvector(shift_left(words, 32 - kBits * (place + 1)) >> (32 - kBits),
                                   Floats);
  }
  Floats pairs(Ints words, int place) const {
    return reinterpret_cast<Floats>(reinterpret_cast<Words>((*this)(words, place)) >> 16 |
                                    reinterpret_cast<Words>((*this)(words, place + kCodes / 2)));
  }
  Ints shorts(Ints words, int place) const {
    using Signed [[gnu::vector_size(4 * kLanes)]] = int16_t;
    const auto halves = reinterpret_cast<Shorts>(words ^ static_cast<int32_t>(flipped));
    return reinterpret_cast<Ints>(reinterpret_cast<Signed>(halves << (16 - kBits * (place + 1))) >>
                                  (16 - kBits));
  }
};

template <class Format>
struct Float8s {
  static constexpr int kCodes = 4;
  Floats operator()(Ints words, int place) const {
    return Format::decode(shift_left(words, 24 - 8 * place));
  }

  // Counting modulo 128, the codes that are not normal numbers come first, and are looked up.
  static constexpr uint16_t kMantissa = Format::kMantissa, kSpecial = Format::kSpecialCodes;
  static constexpr uint16_t kUnusual = kSpecial + (1 << kMantissa);
  Shorts unusual = [] {
    Shorts numbers{};
    for (int i = 0; i < std::min<int>(kUnusual, 2 * kLanes); ++i)
      numbers[i] =
          reinterpret_cast<Words>(Format::decode(Ints{} + (((i - kSpecial) & 127) << 24)))[0] >> 16;
    return numbers;
  }();
  Floats pairs(Ints words, int place) const {
    constexpr uint16_t kRebias = ((127 - Format::kBias) << 7) - (kSpecial << (7 - kMantissa));
    const auto halves = reinterpret_cast<Shorts>(words);
    const Shorts code = ((place == 0 ? halves : halves >> 8) + kSpecial) & 127;
    const Shorts size = code < kUnusual ? pick(unusual, code) : (code << (7 - kMantissa)) + kRebias;
    return reinterpret_cast<Floats>(size | ((place == 0 ? halves << 8 : halves) & 0x8000));
  }
};

struct CodeBook {
  static constexpr int kCodes = 8;
  std::array<Floats, 16 / kLanes> parts;
  // The book twice, since a fifth bit of the index counts too.
  Shorts narrow;

  Floats operator()(Ints words, int place) const {
    const Ints code = words >> 4 * place;
    Floats numbers = pick(parts[0], code);
    for (int part = 1; part < 16 / kLanes; ++part) {
      const Ints is_in_part = kLanes == 8 ? shift_left(code, 28) < 0 : (code & 12) == 4 * part;
      numbers = is_in_part ? pick(parts[part], code) : numbers;
    }
    return numbers;
  }
  Floats pairs(Ints words, int place) const {
    return reinterpret_cast<Floats>(pick(narrow, reinterpret_cast<Shorts>(words) >> 4 * place));
  }
};

template <class Decode>
class PackedMultiplier {
 public:
  PackedMultiplier(const PackedProduct& p, Decode decode)
      : p_(p),
        decode_(decode),
        words_(p.depth / kCodes),
        steps_(divide_up(words_, kLanes)),
        groups_(divide_up(p.depth, p.group)),
        form_(form_for(p)),
        step_size_(vectors_in_step(form_) * kLanes),
        x_(p.rows * steps_ * step_size_),
        group_sums_(p.rows * (groups_ + kLanes)) {
    const int64_t words_per_group = divide_up(p.group, kCodes);
    places_.resize(steps_);
    for (int64_t word = 0, group = 0, left = words_per_group; word < words_; ++word, --left) {
      if (left == 0) std::tie(group, left) = std::pair(group + 1, words_per_group);
      Place& place = places_[word / kLanes];
      if (word % kLanes == 0) place.first = group;
      place.lanes[word % kLanes] = static_cast<int32_t>(group - place.first);
    }
    parallel_for(p.rows, [&](int64_t row) { shuffle_row(row); }, p.rows > kFewRows);
  }

  void run() const {
    if (p_.rows > kFewRows) {
      const int64_t depth = steps_ * step_size_;
      const Product product{{x_.data(), depth}, {nullptr, 0}, p_.result, p_.rows, depth,
                            p_.columns};
      return multiply_by_weights(
          product, [&](auto... where) { return unpack(where...); }, form_ == Form::Pairs);
    }
    constexpr int64_t kLeastSharedWork = 1 << 15, kTaskWords = 1 << 17;
    const int64_t share = divide_up(p_.columns, thread_count());
    const int64_t width = round_up(divide_up(share, 1 + share * words_ / kTaskWords), kLanes);
    const auto task = [&](int64_t i) {
      const int64_t first = i * width, last = std::min(first + width, p_.columns);
      form_ == Form::Floats ? dot_columns<Form::Floats>(first, last)
                            : dot_columns<kNarrow>(first, last);
    };
    parallel_for(divide_up(p_.columns, width), task, p_.depth * p_.columns >= kLeastSharedWork);
  }

 private:
  static constexpr int kCodes = Decode::kCodes;
  static constexpr int64_t kFewRows = 12, kPrefetchWords = 512;
  static constexpr bool kHasShorts = requires(Decode decode) { decode.shorts(Ints{}, 0); };
  static constexpr Form kNarrow = kLanes == 16                ? Form::Pairs
                                  : kLanes == 8 && kHasShorts ? Form::Fixed
                                                              : Form::Floats;

  static Form form_for(const PackedProduct& p) {
    const bool pays =
        kNarrow == Form::Fixed
            ? p.rows <= kFewRows
            : can_multiply_pairs() && (p.rows > 1 || !std::same_as<Decode, Integers<8>>);
    return p.x.dtype == ir::DType::BF16 && pays ? kNarrow : Form::Floats;
  }
  static constexpr int vectors_in_step(Form form) {
    return form == Form::Floats ? kCodes : kCodes / 2 + (form == Form::Fixed ? 1 : 0);
  }

  // The groups of a step's lanes.
  struct Place {
    Ints lanes{};
    int64_t first = 0;

    Floats of(const float* factors) const { return pick(load(factors + first), lanes); }
  };

  // The scales and offsets of up to kLanes outputs, from one group to another.
  class Factors {
   public:
    Factors(const PackedProduct& p, int64_t groups, int64_t first, int64_t count)
        : p_(p), groups_(groups), first_(first), count_(count), room_(2 * kLanes * (count + 1)) {}

    void fetch(int64_t column, int64_t columns) {
      const bool is_one_run = count_ == groups_ && p_.block_rows == 1;
      for (int64_t c = 0; c < (is_one_run ? 1 : columns); ++c) {
        const int64_t start = (column + c) / p_.block_rows * groups_ + first_;
        const int64_t count = is_one_run ? columns * count_ : count_;
        copy(p_.scales.advanced(start), count, scales(c) + first_);
        if (p_.offsets.data != nullptr)
          copy(p_.offsets.advanced(start), count, offsets(c) + first_);
      }
    }
    // Indexed by the number of a group.
    float* scales(int64_t c) const { return room_.data() + c * count_ - first_; }
    float* offsets(int64_t c) const { return scales(c) + kLanes * (count_ + 1); }

   private:
    const PackedProduct& p_;
    int64_t groups_, first_, count_;
    Scratch room_;
  };

  const float* codes_of(int64_t column) const {
    return static_cast<const float*>(p_.codes.data) + column * words_;
  }
  Ints words_at(const float* codes, int64_t step) const {
    const int64_t left = words_ - step * kLanes;
    return reinterpret_cast<Ints>(left >= kLanes ? load(codes + step * kLanes)
                                                 : load(codes + step * kLanes, first_lanes(left)));
  }

  void store_step(const std::array<Floats, kCodes>& vectors, float* destination) const {
    if (form_ == Form::Fixed) return store_fixed(vectors, destination);
    if (form_ == Form::Floats)
      return unroll<kCodes>([&](int i) { store(destination + i * kLanes, vectors[i]); });
    unroll<kCodes / 2>([&](int i) {
      store(destination + i * kLanes, pair_of(vectors[i], vectors[i + kCodes / 2]));
    });
  }

  [[gnu::flatten]] void shuffle_row(int64_t row) const {
    const int64_t padded = steps_ * kCodes * kLanes;
    const Scratch plain(padded);
    copy(p_.x.advanced(row * p_.depth), p_.depth, plain.data());
    std::fill(plain.data() + p_.depth, plain.data() + padded, 0);
    for (int64_t step = 0; step < steps_; ++step) {
      std::array<Floats, kCodes> vectors;
      unroll<kCodes>(
          [&](int i) { vectors[i] = load(plain.data() + (step * kCodes + i) * kLanes); });
      unroll<std::countr_zero(unsigned{kCodes})>([&](int /*level*/) {
        const std::array<Floats, kCodes> before = vectors;
        unroll<kCodes / 2>([&](int i) {
          vectors[i] = evens(before[2 * i], before[2 * i + 1]);
          vectors[kCodes / 2 + i] = odds(before[2 * i], before[2 * i + 1]);
        });
      });
      if (p_.high_first)
        unroll<kCodes / 2>([&](int i) { std::swap(vectors[2 * i], vectors[2 * i + 1]); });
      store_step(vectors, x_.data() + (row * steps_ + step) * step_size_);
    }
    for (int64_t group = 0; p_.offsets.data != nullptr && group < groups_; ++group) {
      const int64_t end = std::min((group + 1) * p_.group, p_.depth);
      Floats sum{};
      for (int64_t k = group * p_.group; k < end; k += kLanes)
        sum += load(plain.data() + k, first_lanes(end - k));
      group_sums_.data()[row * groups_ + group] = add_lanes(std::array{sum})[0];
    }
  }

  // The products of one step with a row of `x`, before their scales.
  template <Form kForm>
  static Floats dot_step(const Decode& decode, Ints words, const float* x) {
    if constexpr (kForm == Form::Fixed) {
      Ints sum{};
      unroll<kCodes / 2>([&](int place) {
        sum += multiply_shorts(decode.shorts(words, place),
                               reinterpret_cast<Ints>(load(x + place * kLanes)));
      });
      return __builtin_convertvector(sum, Floats) * load(x + kCodes / 2 * kLanes);
    } else {
      constexpr bool kPairs = kForm == Form::Pairs;
      Floats sum{};
      unroll<vectors_in_step(kForm)>([&](int place) {
        const Floats numbers = kPairs ? decode.pairs(words, place) : decode(words, place);
        sum = multiply_add<kPairs>(numbers, load(x + place * kLanes), sum);
      });
      return sum;
    }
  }

  template <int kRows, Form kForm>
  [[gnu::flatten]] void dot_tile(const Factors& factors, int64_t row, int64_t column,
                                 int64_t columns) const {
    const Decode decode = decode_;
    constexpr int kVectors = vectors_in_step(kForm);
    const int64_t stride = steps_ * kVectors * kLanes;
    const int64_t steps_in_group = p_.group / (kCodes * kLanes);
    const int64_t uniform_steps = p_.group % (kCodes * kLanes) == 0 ? words_ / kLanes : 0;
    std::array<std::array<Floats, kLanes>, kRows> totals{};
    for (int64_t c = 0; c < columns; ++c) {
      const float *codes = codes_of(column + c), *scales = factors.scales(c);
      const float* x = x_.data() + row * stride;
      std::array<Floats, kRows> sums{};
      const auto add_step = [&](int64_t step, Ints words, Floats scale) {
        __builtin_prefetch(codes + step * kLanes + kPrefetchWords);
        unroll<kRows>([&](int r) {
          sums[r] +=
              dot_step<kForm>(decode, words, x + r * stride + step * kVectors * kLanes) * scale;
        });
      };
      int64_t step = 0;
      // Where groups are of whole steps, all lanes have one scale.
      for (int64_t group = 0; step < uniform_steps; ++group) {
        const Floats scale = splat(scales[group]);
        for (const int64_t end = std::min(step + steps_in_group, uniform_steps); step < end; ++step)
          add_step(step, reinterpret_cast<Ints>(load(codes + step * kLanes)), scale);
      }
      for (; step < steps_; ++step) add_step(step, words_at(codes, step), places_[step].of(scales));
      for (int64_t group = 0; p_.offsets.data != nullptr && group < groups_; group += kLanes) {
        const Lanes lanes = first_lanes(groups_ - group);
        const Floats offsets = load(factors.offsets(c) + group, lanes);
        unroll<kRows>([&](int r) {
          sums[r] += offsets * load(group_sums_.data() + (row + r) * groups_ + group, lanes);
        });
      }
      unroll<kRows>([&](int r) { totals[r][c] = sums[r]; });
    }
    for (int r = 0; r < kRows; ++r)
      store(p_.result + (row + r) * p_.columns + column, add_lanes(totals[r]),
            first_lanes(columns));
  }

  template <Form kForm>
  void dot_columns(int64_t first, int64_t last) const {
    Factors factors(p_, groups_, 0, groups_);
    for (int64_t column = first; column < last; column += kLanes) {
      const int64_t columns = std::min(kLanes, last - column);
      factors.fetch(column, columns);
      int64_t row = 0;
      for (; row + 4 <= p_.rows; row += 4) dot_tile<4, kForm>(factors, row, column, columns);
      for (; row < p_.rows; ++row) dot_tile<1, kForm>(factors, row, column, columns);
    }
  }

  // As Strips does.
  [[gnu::flatten]] Strip unpack(int64_t column, int64_t columns, int64_t k, int64_t depth,
                                float* room) const {
    const Decode decode = decode_;
    const int64_t first = k / step_size_, last = (k + depth) / step_size_;
    const int64_t stride = Strip::floats(depth) / kStripRows, group = places_[first].first;
    Factors factors(p_, groups_, group,
                    std::min(places_[last - 1].first + kLanes, groups_) - group);
    factors.fetch(column, columns);
    for (int64_t c = 0; c < columns; ++c) {
      const float* codes = codes_of(column + c);
      for (int64_t step = first; step < last; ++step) {
        __builtin_prefetch(codes + kStripRows * words_ + step * kLanes, 0, 2);
        const Ints words = words_at(codes, step);
        const Floats scale = places_[step].of(factors.scales(c));
        const Floats offset =
            p_.offsets.data == nullptr ? Floats{} : places_[step].of(factors.offsets(c));
        std::array<Floats, kCodes> weights;
        unroll<kCodes>([&](int place) { weights[place] = decode(words, place) * scale + offset; });
        store_step(weights, room + c * stride + (step - first) * step_size_);
      }
    }
    return {room, columns, stride, 1};
  }

  const PackedProduct& p_;
  Decode decode_;
  int64_t words_, steps_, groups_;
  Form form_;
  // The floats that a step of `x_` takes.
  int64_t step_size_;
  Scratch x_, group_sums_;
  std::vector<Place> places_;
};

}  // namespace

void multiply_packed(const PackedProduct& p) {
  const auto run = [&](auto decode) { PackedMultiplier(p, decode).run(); };
  const bool is_unsigned = p.codes.dtype == ir::DType::U8;
  if (p.codes.dtype == ir::DType::F8E4M3FN) return run(Float8s<Float8E4M3>());
  if (p.codes.dtype == ir::DType::F8E5M2) return run(Float8s<Float8E5M2>());
  if (p.bits == 8) return run(Integers<8>{is_unsigned ? 0x80808080 : 0});
  // Where the book fits into one register, looking up is the faster way for integers too.
  if constexpr (kLanes < 16) {
    if (p.code_book == nullptr) return run(Integers<4>{is_unsigned ? 0x88888888 : 0});
  }
  CodeBook book{};
  for (int i = 0; i < 16; ++i) {
    const auto integer = static_cast<float>((is_unsigned ? i : i ^ 8) - 8);
    book.parts[i / kLanes][i % kLanes] = p.code_book == nullptr ? integer : p.code_book[i];
  }
  for (int i = 0; i < 2 * kLanes; ++i)
    book.narrow[i] = reinterpret_cast<Shorts>(pair_of(book.parts[0], Floats{}))[2 * (i % kLanes)];
  run(book);
}

}  // namespace tpu::cpu_kernels::TPU_ISA
