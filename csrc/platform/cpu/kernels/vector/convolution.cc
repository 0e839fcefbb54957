// A convolution is the product of the weights, [outputs, inputs × taps], with a matrix that has a
// column for each pixel of the result. That matrix exists only as panels.
#include <vector>

#include "platform/cpu/kernels/vector/tile.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

// Lanes of a vector of columns that one load can fill: lane i comes from offset + i * spacing.
struct Run {
  int32_t offset;
  Lanes lanes;
  bool more;  // Whether the next run is of the same vector.
};

// Bit i becomes bit 2i.
Lanes spread(Lanes bits) {
  bits = (bits | bits << 8) & 0x00ff00ff;
  bits = (bits | bits << 4) & 0x0f0f0f0f;
  bits = (bits | bits << 2) & 0x33333333;
  return (bits | bits << 1) & 0x55555555;
}

// The index along `axis` that a tap reads for each lane's pixel, or -1 if it reads a zero.
Ints source_index(const Convolution::Axis& axis, Ints pixel, int64_t tap) {
  const auto number = [](int64_t x) { return static_cast<int32_t>(x); };
  Ints index = pixel * number(axis.stride) + number(tap * axis.dilation - axis.padding);
  if (const int32_t gap = number(axis.input_dilation); gap > 1)
    index = index % gap == 0 ? index / gap : -1;
  return index >= 0 && index < number(axis.input) ? index : -1;
}

class ConvolutionEnds final : public BlockEnds {
 public:
  ConvolutionEnds(const Convolution& convolution, const Block& block)
      : c_(convolution),
        block_(block),
        pixels_(c_.height.output * c_.width.output),
        plane_(c_.height.input * c_.width.input),
        taps_(c_.height.taps * c_.width.taps),
        vectors_(divide_up(block.columns, kLanes)),
        spacing_(c_.width.stride == 2 && c_.width.input_dilation == 1 ? 2 : 1) {
    find_runs();
    for (int64_t column = 0; column < block.columns; column += kPanelColumns)
      panel_offsets_.push_back(result_offset(column));
  }

  void fill(const Panels& panels, int64_t first_k) const override {
    spacing_ == 1 ? fill_spaced<1>(panels, first_k) : fill_spaced<2>(panels, first_k);
  }

  void prepare(int64_t row, int64_t rows, int64_t column) const override {
    for (int64_t r = row; r < row + rows; ++r) {
      const int64_t offset = panel_offsets_[column / kPanelColumns] + channel_of(r) * pixels_;
      prefetch_panel_row(c_.result + offset);
      if (c_.residual != nullptr) prefetch_panel_row(c_.residual + offset);
    }
  }

  [[gnu::flatten]] void finish(int64_t row, const float* sums) const override {
    const int64_t channel = channel_of(row), image = c_.groups * c_.outputs * pixels_;
    const Epilogue epilogue(c_, channel);
    int64_t offset = panel_offsets_[0] + channel * pixels_, room = pixels_ - first_pixel_;
    for (int64_t left = block_.columns; left > 0;) {
      const int64_t count = std::min(left, room);
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) epilogue.write(offset + i, load(sums + i));
      const Lanes rest = first_lanes(count - i);
      if (rest != 0) epilogue.write(offset + i, load(sums + i, rest), rest);
      sums += count;
      left -= count;
      offset += count + image - pixels_;
      room = pixels_;
    }
  }

 private:
  int64_t channel_of(int64_t row) const {
    return block_.batch * c_.outputs + block_.first_row + row;
  }

  // Of the first channel.
  int64_t result_offset(int64_t column) const {
    column += block_.first_column;
    return column / pixels_ * c_.groups * c_.outputs * pixels_ + column % pixels_;
  }

  template <int kSpacing>
  [[gnu::flatten]] void fill_spaced(const Panels panels, int64_t first_k) const {
    const int64_t plane = plane_, vectors = vectors_;
    const float* channel = c_.input + (block_.batch * c_.inputs + first_k / taps_) * plane;
    const auto read = [&](const Run& run) {
      const float* source = channel + run.offset;
      unroll<kSpacing>([&](int i) { __builtin_prefetch(source + 3 * plane + i * kLanes); });
      if (kSpacing == 1) return reinterpret_cast<Ints>(load(source, run.lanes));
      return reinterpret_cast<Ints>(evens(load(source, run.lanes & first_lanes(kLanes)),
                                          load(source + kLanes, run.lanes >> kLanes)));
    };
    const Run* run = &runs_[first_runs_[first_k % taps_]];
    const Run* const end = runs_.data() + runs_.size();
    for (int64_t k = 0; k < panels.depth; ++k) {
      float* panel = panels.at(k, 0);
      for (int64_t v = 0; v < vectors; v += kPanelVectors, panel += panels.depth * kPanelColumns) {
        unroll<kPanelVectors>([&](int i) {
          if (v + i >= vectors) return;
          Ints x = read(*run);
          while (run++->more) x |= read(*run);
          store(panel + i * kLanes, reinterpret_cast<Floats>(x));
        });
      }
      if (run < end) continue;
      run = runs_.data();
      channel += plane;
    }
  }

  // They are the same for every channel.
  void find_runs() {
    struct Pixels {
      Ints image, y, x;
    };
    std::vector<Pixels> columns(vectors_);
    int64_t image = block_.first_column / pixels_;
    int64_t y = first_pixel_ / c_.width.output, x = first_pixel_ % c_.width.output;
    for (int64_t column = 0; column < block_.columns; ++column) {
      Pixels& vector = columns[column / kLanes];
      vector.image[column % kLanes] = static_cast<int32_t>(image * c_.groups * c_.inputs * plane_);
      vector.y[column % kLanes] = static_cast<int32_t>(y);
      vector.x[column % kLanes] = static_cast<int32_t>(x);
      if (++x == c_.width.output) x = 0, ++y;
      if (y == c_.height.output) y = 0, ++image;
    }
    for (int64_t tap = 0; tap < taps_; ++tap) {
      first_runs_.push_back(runs_.size());
      for (int64_t v = 0; v < vectors_; ++v) {
        const Ints row = source_index(c_.height, columns[v].y, tap / c_.width.taps);
        const Ints place = source_index(c_.width, columns[v].x, tap % c_.width.taps);
        const Ints offsets = columns[v].image + row * static_cast<int32_t>(c_.width.input) + place -
                             lane_numbers() * spacing_;
        Lanes left = lanes_where((row | place) >= 0) & first_lanes(block_.columns - v * kLanes);
        if (left == 0) runs_.emplace_back();
        while (left != 0) {
          const int32_t offset = offsets[std::countr_zero(left)];
          const Lanes lanes = left & lanes_where(offsets == offset);
          left &= ~lanes;
          runs_.push_back({offset, spacing_ == 1 ? lanes : spread(lanes), left != 0});
        }
      }
    }
  }

  const Convolution& c_;
  Block block_;  // Its `batch` is the group.
  int64_t pixels_, plane_, taps_, vectors_;
  int32_t spacing_;
  int64_t first_pixel_ = block_.first_column % pixels_;
  std::vector<Run> runs_;
  std::vector<size_t> first_runs_;  // Of each tap.
  std::vector<int64_t> panel_offsets_;
};

}  // namespace

void convolve(const Convolution& c) {
  if (convolve_by_winograd(c)) return;
  const int64_t depth = c.inputs * c.height.taps * c.width.taps;
  const int64_t columns = c.batch * c.height.output * c.width.output;
  Block::for_each(c.groups, c.outputs, depth, columns, [&](const Block& block) {
    const Matrix weights{c.weights + block.batch * c.outputs * depth, depth};
    multiply_block(block, weights, depth, ConvolutionEnds(c, block));
  });
}

}  // namespace tpu::cpu_kernels::TPU_ISA
