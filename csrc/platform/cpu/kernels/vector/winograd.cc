// Lavin and Gray, "Fast algorithms for convolutional neural networks" (2015). A 4 by 4 square of
// the result of a 3 by 3 convolution takes 36 multiplications, not 144: the weights and each 6 by 6
// patch are transformed, 36 matrix products sum over the channels, and the sums are transformed
// back. The lanes of a vector are channels throughout.
#include <atomic>

#include "platform/cpu/kernels/parallel.h"
#include "platform/cpu/kernels/scratch.h"
#include "platform/cpu/kernels/vector/tile.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

constexpr int kSquare = 4, kPatch = 6, kTerms = kPatch * kPatch, kTaps = 9;
// The channels that a task takes at a time. With kBlockSquares, its data fit in the L2 cache.
constexpr int64_t kOutputs = 2 * kLanes, kInputs = 64, kBlockSquares = 64;
constexpr int64_t kMostPatchFloats = 1 << 20;

// Polynomials are evaluated at 0, ±kA, ±kB and infinity. These round less than the usual 1 and 2.
constexpr float kA = 0.625F, kB = 1.5F, kAA = kA * kA, kBB = kB * kB;

template <size_t kCount>
using Line = std::array<Floats, kCount>;

Line<kPatch> transform(const Line<kPatch>& d) {
  const Floats even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
  const Floats even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
  return {d[4] + kAA * kBB * d[0] - (kAA + kBB) * d[2],
          even_a + kA * odd_a,
          even_a - kA * odd_a,
          even_b + kB * odd_b,
          even_b - kB * odd_b,
          d[5] + kAA * kBB * d[1] - (kAA + kBB) * d[3]};
}

Line<kPatch> transform(const Line<3>& g) {
  constexpr float kForA = 1 / (2 * kAA * (kAA - kBB)), kForB = 1 / (2 * kBB * (kBB - kAA));
  const Floats even_a = (g[0] + kAA * g[2]) * kForA, even_b = (g[0] + kBB * g[2]) * kForB;
  return {g[0] * (1 / (kAA * kBB)),   even_a + kA * kForA * g[1], even_a - kA * kForA * g[1],
          even_b + kB * kForB * g[1], even_b - kB * kForB * g[1], g[2]};
}

Line<kSquare> transform_back(const Line<kPatch>& m) {
  const Floats sum_a = m[1] + m[2], gap_a = m[1] - m[2], sum_b = m[3] + m[4], gap_b = m[3] - m[4];
  return {m[0] + sum_a + sum_b, kA * gap_a + kB * gap_b, kAA * sum_a + kBB * sum_b,
          m[5] + kA * kAA * gap_a + kB * kBB * gap_b};
}

// Applies a transform of kIn values to kOut along both axes of a square.
template <int kIn, int kOut, class Transform, class Read, class Write>
void along_both_axes(const Transform& along_one, const Read& read, const Write& write) {
  std::array<Line<kIn>, kOut> half;
  unroll<kIn>([&](int y) {
    Line<kIn> row;
    unroll<kIn>([&](int x) { row[x] = read(y, x); });
    const Line<kOut> done = along_one(row);
    unroll<kOut>([&](int x) { half[x][y] = done[x]; });
  });
  unroll<kOut>([&](int x) {
    const Line<kOut> done = along_one(half[x]);
    unroll<kOut>([&](int y) { write(y, x, done[y]); });
  });
}

constexpr auto kTransform = [](const auto& line) { return transform(line); };

// A band is a row of squares in one image, and a block is some consecutive bands.
class Winograd {
 public:
  explicit Winograd(const Convolution& convolution)
      : c_(convolution),
        across_(divide_up(c_.width.output, kSquare)),
        down_(divide_up(c_.height.output, kSquare)),
        bands_(c_.batch * down_),
        blocks_(divide_up(bands_, std::max<int64_t>(kBlockSquares / across_, 1))),
        block_bands_(divide_up(bands_, blocks_)),
        rows_(round_up(block_bands_ * across_, kStripRows)),
        // The odd line keeps the 36 terms of a value out of each other's sets in the cache.
        patch_term_(rows_ * kInputs + 16),
        block_floats_(divide_up(c_.inputs, kInputs) * kTerms * patch_term_) {}

  bool is_faster() const {
    // Transforming the weights costs a block as much as this many multiplications.
    constexpr int64_t kWeightCost = 130;
    const int64_t direct = kTaps * c_.batch * c_.height.output * c_.width.output;
    return 3 * blocks_ * (kTerms * rows_ + kWeightCost) < 2 * direct;
  }

  bool run() {
    const int64_t at_once = std::clamp<int64_t>(kMostPatchFloats / block_floats_, 1, blocks_);
    const int64_t inputs = divide_up(c_.inputs, kOutputs),
                  outputs = divide_up(c_.outputs, kOutputs);
    const Scratch patches(at_once * block_floats_);
    for (int64_t first = 0; first < blocks_ && finite_; first += at_once) {
      const int64_t count = std::min(at_once, blocks_ - first);
      parallel_for(count * inputs, [&](int64_t task) {
        transform_patches(first + task / inputs, task % inputs * kOutputs,
                          patches.data() + task / inputs * block_floats_);
      });
      parallel_for(count * outputs, [&](int64_t task) {
        compute(first + task / outputs, task % outputs * kOutputs,
                patches.data() + task / outputs * block_floats_);
      });
    }
    return finite_;
  }

 private:
  int64_t bands_of(int64_t block) const {
    return std::min(block_bands_, bands_ - block * block_bands_);
  }

  // `patches` is [inputs / kInputs, kTerms, rows_, kInputs].
  [[gnu::flatten]] void transform_patches(int64_t block, int64_t channel, float* patches) const {
    const int64_t width = c_.width.input, plane = c_.height.input * width, term = patch_term_;
    const int64_t channels = std::min(kOutputs, c_.inputs - channel);
    const Scratch room(Panels::floats(kPatch * width, channels));
    patches += channel / kInputs * kTerms * term + channel % kInputs;
    for (int64_t i = 0; i < bands_of(block); ++i) {
      const int64_t band = block * block_bands_ + i,
                    top = band % down_ * kSquare - c_.height.padding;
      const int64_t first = std::clamp<int64_t>(top, 0, c_.height.input);
      const int64_t last = std::clamp<int64_t>(top + kPatch, 0, c_.height.input);
      const Panels pixels{room.data(), (last - first) * width, channels};
      const float* source = c_.input + (band / down_ * c_.inputs + channel) * plane + first * width;
      pixels.fill({source, plane, false, true});
      for (int64_t square = 0; square < across_; ++square, patches += kInputs) {
        const int64_t left = square * kSquare - c_.width.padding;
        for (int64_t lane = 0; lane < channels; lane += kLanes) {
          const float* corner = room.data() + ((top - first) * width + left) * kPanelColumns + lane;
          const auto read = [&](int y, int x) {
            const bool inside =
                top + y >= first && top + y < last && left + x >= 0 && left + x < width;
            return inside ? load(corner + (y * width + x) * kPanelColumns) : Floats{};
          };
          along_both_axes<kPatch, kPatch>(kTransform, read, [&](int y, int x, Floats value) {
            store(patches + (y * kPatch + x) * term + lane, value);
          });
        }
      }
    }
  }

  static constexpr int64_t kWeightTerm = kInputs * kPanelColumns + 16;

  // Into a panel for each term.
  [[gnu::flatten]] void transform_weights(const float* weights, int64_t inputs, int64_t outputs,
                                          float* panels) const {
    const Scratch taps(Panels::floats(kTaps * kLanes, outputs));
    for (int64_t input = 0; input < inputs; ++input) {
      if (input % kLanes == 0) {
        Panels{taps.data(), kTaps * std::min(kLanes, inputs - input), outputs}.fill(
            {weights + input * kTaps, c_.inputs * kTaps, false, true});
      }
      for (int64_t lane = 0; lane < outputs; lane += kLanes) {
        const float* first = taps.data() + input % kLanes * kTaps * kPanelColumns + lane;
        float* destination = panels + input * kPanelColumns + lane;
        along_both_axes<3, kPatch>(
            kTransform, [&](int y, int x) { return load(first + (y * 3 + x) * kPanelColumns); },
            [&](int y, int x, Floats value) {
              store(destination + (y * kPatch + x) * kWeightTerm, value);
            });
      }
    }
  }

  void compute(int64_t block, int64_t channel, const float* patches) {
    const int64_t outputs = std::min(kOutputs, c_.outputs - channel);
    const int64_t squares = bands_of(block) * across_, sum_term = rows_ * kOutputs + 16;
    const Scratch panels(kTerms * kWeightTerm), sums(kTerms * sum_term);
    for (int64_t input = 0; input < c_.inputs; input += kInputs) {
      const int64_t depth = std::min(kInputs, c_.inputs - input);
      const float* weights = c_.weights + (channel * c_.inputs + input) * kTaps;
      transform_weights(weights, depth, outputs, panels.data());
      for (int64_t term = 0; term < kTerms; ++term, patches += patch_term_) {
        // The weights of one output for the next turn.
        for (int64_t i = 0; term < outputs && i < kInputs * kTaps; i += 16)
          __builtin_prefetch(weights + (term * c_.inputs + kInputs) * kTaps + i, 0, 2);
        const Panels right{panels.data() + term * kWeightTerm, depth, outputs};
        for (int64_t row = 0; row < squares; row += kStripRows) {
          const Strip strip{patches + row * kInputs, std::min(kStripRows, squares - row), kInputs,
                            1};
          for (int64_t i = 0; i < kStripRows * kInputs; i += 16)
            __builtin_prefetch(strip.data + 2 * kStripRows * kInputs + i, 0, 2);
          multiply_tile(strip, right, 0, depth,
                        {sums.data() + term * sum_term + row * kOutputs, kOutputs, input > 0});
        }
      }
    }
    for (int64_t i = 0; i < bands_of(block); ++i) {
      for (int64_t lane = 0; lane < outputs; lane += kLanes) {
        finish(block * block_bands_ + i, channel + lane,
               sums.data() + i * across_ * kOutputs + lane, sum_term);
      }
    }
  }

  [[gnu::flatten]] void finish(int64_t band, int64_t channel, const float* sums, int64_t term) {
    const int64_t width = c_.width.output, top = band % down_ * kSquare;
    const int64_t count = std::min<int64_t>(kSquare, c_.height.output - top) * width;
    const int64_t channels = std::min(kLanes, c_.outputs - channel),
                  plane = c_.height.output * width;
    const int64_t start = (band / down_ * c_.outputs + channel) * plane + top * width;
    const Scratch room(round_up(kSquare * width, kLanes) * kLanes);
    float* const pixels = room.data();
    Floats nothing{};
    for (int64_t left = 0; left < width; left += kSquare, sums += kOutputs) {
      for (int64_t i = 0; i < channels; ++i)
        __builtin_prefetch(c_.result + start + i * plane + left * kSquare);
      along_both_axes<kPatch, kSquare>(
          transform_back, [&](int y, int x) { return load(sums + (y * kPatch + x) * term); },
          [&](int y, int x, Floats value) {
            nothing += value * 0;
            if (left + x < width) store(pixels + (y * width + left + x) * kLanes, value);
          });
    }
    if (lanes_where(nothing != 0) != 0) finite_ = false;
    for (int64_t pixel = 0; pixel < count; pixel += kLanes) {
      Line<kLanes> square;
      unroll<kLanes>([&](int i) { square[i] = load(pixels + (pixel + i) * kLanes); });
      transpose(square);
      for (int64_t i = 0; i < channels; ++i)
        Epilogue(c_, channel + i)
            .write(start + i * plane + pixel, square[i], first_lanes(count - pixel));
    }
  }

  const Convolution& c_;
  int64_t across_, down_, bands_, blocks_, block_bands_, rows_, patch_term_, block_floats_;
  std::atomic<bool> finite_{true};
};

}  // namespace

bool convolve_by_winograd(const Convolution& c) {
  constexpr int64_t kFewestChannels = 32;
  const auto suits = [](const Convolution::Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 && axis.input_dilation == 1;
  };
  if (!suits(c.height) || !suits(c.width) || c.groups > 1 ||
      std::min(c.inputs, c.outputs) < kFewestChannels) {
    return false;
  }
  Winograd winograd(c);
  return winograd.is_faster() && winograd.run();
}

}  // namespace tpu::cpu_kernels::TPU_ISA
