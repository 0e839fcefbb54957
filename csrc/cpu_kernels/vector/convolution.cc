// A convolution is the product of the weights, [outputs, inputs × taps], with a matrix that has a
// column for each pixel of the result. That matrix exists only as panels.
#include <vector>

#include "cpu_kernels/vector/tile.h"

namespace tpu::cpu_kernels::TPU_ISA {
namespace {

// Lanes of a vector of columns that one load can fill: lane i comes from offset + i * spacing.
struct Run {
  int32_t offset;
  Lanes lanes;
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
    const float* group = c_.input + block_.batch * c_.inputs * plane_;
    const float* channel = group + first_k / taps_ * plane_;
    for (int64_t k = 0, tap = first_k % taps_; k < panels.depth; ++k) {
      const int32_t* first = &first_run_[tap * vectors_];
      for (int64_t v = 0; v < vectors_; ++v) {
        Ints x{};
        for (int32_t i = first[v]; i < first[v + 1]; ++i)
          x |= reinterpret_cast<Ints>(read(channel + runs_[i].offset, runs_[i].lanes));
        store(panels.at(k, v * kLanes), reinterpret_cast<Floats>(x));
      }
      if (++tap < taps_) continue;
      tap = 0;
      channel += plane_;
    }
  }

  void prepare(int64_t row, int64_t rows, int64_t column) const override {
    for (int64_t r = row; r < row + rows; ++r) {
      const int64_t offset = panel_offsets_[column / kPanelColumns] + channel_of(r) * pixels_;
      prefetch_panel_row(c_.result + offset);
      if (c_.residual != nullptr) prefetch_panel_row(c_.residual + offset);
    }
  }

  void finish(int64_t row, const float* sums) const override {
    const int64_t channel = channel_of(row), image = c_.groups * c_.outputs * pixels_;
    const auto of_channel = [&](const float* all, float neutral) {
      return all == nullptr ? neutral : all[channel];
    };
    const float before = of_channel(c_.before, 0), scale = of_channel(c_.scale, 1);
    const float after = of_channel(c_.after, -0.F), floor = c_.floor;
    int64_t offset = panel_offsets_[0] + channel * pixels_, room = pixels_ - first_pixel_;
    for (int64_t left = block_.columns; left > 0;) {
      const int64_t count = std::min(left, room);
      float* result = c_.result + offset;
      const float* residual = c_.residual == nullptr ? nullptr : c_.residual + offset;
      const auto write = [&](int64_t i, auto... lanes) {
        Floats y = (load(sums + i, lanes...) + before) * scale + after;
        if (residual != nullptr) y += load(residual + i, lanes...);
        store(result + i, y < floor ? splat(floor) : y, lanes...);
      };
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) write(i);
      if (i < count) write(i, first_lanes(count - i));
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

  Floats read(const float* source, Lanes lanes) const {
    __builtin_prefetch(source + 2 * plane_);
    if (spacing_ == 1) return load(source, lanes);
    return evens(load(source, lanes & first_lanes(kLanes)), load(source + kLanes, lanes >> kLanes));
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
      for (int64_t v = 0; v < vectors_; ++v) {
        const Ints row = source_index(c_.height, columns[v].y, tap / c_.width.taps);
        const Ints place = source_index(c_.width, columns[v].x, tap % c_.width.taps);
        const Ints offsets = columns[v].image + row * static_cast<int32_t>(c_.width.input) + place -
                             lane_numbers() * spacing_;
        Lanes left = lanes_where((row | place) >= 0) & first_lanes(block_.columns - v * kLanes);
        while (left != 0) {
          const int32_t offset = offsets[std::countr_zero(left)];
          const Lanes lanes = left & lanes_where(offsets == offset);
          runs_.push_back({offset, spacing_ == 1 ? lanes : spread(lanes)});
          left &= ~lanes;
        }
        first_run_.push_back(static_cast<int32_t>(runs_.size()));
      }
    }
  }

  const Convolution& c_;
  Block block_;  // Its `batch` is the group.
  int64_t pixels_, plane_, taps_, vectors_;
  int32_t spacing_;
  int64_t first_pixel_ = block_.first_column % pixels_;
  std::vector<Run> runs_;
  std::vector<int32_t> first_run_{0};  // For each tap and vector.
  std::vector<int64_t> panel_offsets_;
};

}  // namespace

void convolve(const Convolution& c) {
  const int64_t depth = c.inputs * c.height.taps * c.width.taps;
  const int64_t columns = c.batch * c.height.output * c.width.output;
  Block::for_each(c.groups, c.outputs, depth, columns, [&](const Block& block) {
    const Matrix weights{c.weights + block.batch * c.outputs * depth, depth};
    multiply_block(block, weights, depth, ConvolutionEnds(c, block));
  });
}

}  // namespace tpu::cpu_kernels::TPU_ISA
