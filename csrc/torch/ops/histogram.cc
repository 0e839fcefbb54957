// Counting elements into bins.
#include <cmath>

#include "torch/ops/common.h"

namespace tpu::ops {
namespace {

using Range = std::optional<std::vector<double>>;

// A negative bin counts nowhere.
Value tally(V bin, V weights, int64_t bins) {
  return scatter(Op::Add, zeros({bins}, weights.dtype()), {0}, {bin}, weights);
}

Value bincount(Call& call, const Tensor& self, V weights, int64_t least_bins) {
  TORCH_CHECK(least_bins >= 0, "minlength should be >= 0");
  TORCH_CHECK(self.dim() == 1, "bincount only supports 1-d non-negative integral inputs.");
  if (self.numel() == 0) return zeros({least_bins}, DType::S64);
  require_kind(dtype_of(self), kInteger);
  TORCH_CHECK(!weights || weights.shape() == Dims{self.numel()},
              "weights should be 1-d and have the same length as input");
  const Value x = read(self, DType::S64);
  const int64_t greatest = read_back(call, where(amin(x) < 0, -1, amax(x)));
  TORCH_CHECK(greatest >= 0, "bincount only supports 1-d non-negative integral inputs.");
  const int64_t bins = std::max(greatest + 1, least_bins);
  const Value bin = read(self, index_dtype(bins));
  if (!weights)
    return convert(tally(bin, constant(1, index_dtype(self.numel())), bins), DType::S64);
  return tally(bin, weights.dtype() == DType::F32 ? weights : convert(weights, DType::F64), bins);
}

struct Interval {
  Value low, high;
};

// From the data if no range is given. An empty interval is widened by `margin` at each end.
Interval interval_of(V x, const double* range, double margin) {
  Interval span{constant(0, x.dtype()), constant(1, x.dtype())};
  if (range != nullptr) {
    TORCH_CHECK(std::isfinite(range[0]) && std::isfinite(range[1]) && range[0] <= range[1],
                current_origin(), ": the range must be finite and ascend, but got [", range[0],
                ", ", range[1], "]");
    span = {like(x, range[0]), like(x, range[1])};
  } else if (x.numel() > 0) {
    check(~isfinite(x), {Violation::BadValue});
    span = {amin(x), amax(x)};
  }
  const Value extra = convert(span.low == span.high, x.dtype()) * margin;
  return {span.low - extra, span.high + extra};
}

// MoE layers count their tokens this way, in integers on any device but the CPU.
Value histc(V self, int64_t bins, const Scalar& least, const Scalar& greatest) {
  TORCH_CHECK(bins > 0, "bins must be > 0, but got ", bins);
  require_kind(self.dtype(), kInteger | kFloat);
  const Value x = flatten(convert(self, self.dtype() == DType::F64 ? DType::F64 : DType::F32));
  const std::array range{least.toDouble(), greatest.toDouble()};
  TORCH_CHECK(!std::isfinite(range[0] - range[1]) || range[0] <= range[1],
              "torch.histc: max must be larger than min");
  const auto [low, high] =
      interval_of(x, range[0] == range[1] && x.numel() > 0 ? nullptr : range.data(), 1);
  const Value bin = minimum((x - low) * size_like(x, bins) / (high - low), size_like(x, bins - 1));
  const Value counted = where((x >= low) & (x <= high), convert(bin, index_dtype(bins)), -1);
  return convert(tally(counted, constant(1, index_dtype(x.numel())), bins), self.dtype());
}

// [points, coordinates].
Value points_of(V x, int64_t coordinates) {
  TORCH_CHECK(x.rank() >= 2 && x.size(-1) == coordinates && coordinates > 0,
              "histogramdd: expected at least 2 dimensions and bins for each item of the last, but "
              "got sizes ",
              to_sizes(x.shape()), " and bins for ", coordinates);
  return reshape(floating(x), {x.numel() / coordinates, coordinates});
}

Values even_edges(V self, IntArrayRef bins, const Range& range) {
  const Value points = points_of(self, std::ssize(bins));
  TORCH_CHECK(!range || range->size() == 2 * bins.size(), "torch.histogramdd: range should have ",
              2 * bins.size(), " elements, but got ", range->size());
  Values edges;
  for (int64_t i = 0; i < std::ssize(bins); ++i) {
    TORCH_CHECK(bins[i] > 0, "torch.histogram(): bins must be > 0, but got ", bins[i]);
    const auto [low, high] =
        interval_of(narrow(points, 1, i, 1), range ? range->data() + 2 * i : nullptr, 0.5);
    edges.push_back(convert(linspace(low, high, bins[i] + 1), self.dtype()));
  }
  return edges;
}

Value histogram(V self, const Values& edges, V weights, bool density) {
  const Value points = points_of(self, edges.size());
  TORCH_CHECK(!weights || (weights.dtype() == self.dtype() && weights.numel() == points.size(0)),
              "torch.histogram: expected a weight of the input's dtype for each point, but got ",
              info(weights.dtype()).name, to_sizes(weights.shape()));
  Dims shape;
  Values bins;
  Value volume = constant(1, points.dtype());
  for (V given : edges) {
    TORCH_CHECK(given.rank() == 1 && given.numel() > 1 && given.dtype() == self.dtype(),
                "torch.histogram: expected at least 2 edges of the input's dtype, but got ",
                info(given.dtype()).name, to_sizes(given.shape()));
    const int64_t count = given.numel() - 1;
    const Value edge = widen(given), x = flatten(narrow(points, 1, shape.size(), 1));
    const Value bin = search_sorted(narrow(edge, 0, 0, count), x, true) - 1;
    bins.push_back(where(x <= narrow(edge, 0, count, 1), bin, -1));
    volume =
        unsqueeze(volume, volume.rank()) * (narrow(edge, 0, 1, count) - narrow(edge, 0, 0, count));
    shape.push_back(count);
  }
  const Value counts = scatter(Op::Add, zeros(shape, points.dtype()), all_axes(shape.size()), bins,
                               weights ? flatten(widen(weights)) : constant(1, points.dtype()));
  return convert(density ? counts / sum(counts) / volume : counts, self.dtype());
}

Value as_column(V x) { return reshape(x, {x.numel(), 1}); }

const OpFamily kHistogram([] {
  lower("bincount", bincount);
  lower("histc", histc);
  lower("histogram.bins_tensor", [](V x, V edges, V weights, bool density) {
    return Values{histogram(as_column(x), {edges}, weights, density), edges};
  });
  lower("histogram.bin_ct", [](V x, int64_t bins, const Range& range, V weights, bool density) {
    const Values edges = even_edges(as_column(x), bins, range);
    return Values{histogram(as_column(x), edges, weights, density), edges[0]};
  });
  lower("_histogramdd_bin_edges", [](Call& call, V x, IntArrayRef bins, const Range& range) {
    std::vector<Tensor> edges;
    for (V edge : even_edges(x, bins, range)) edges.push_back(to_tensor(edge, call.device()));
    return Call::Returns{edges};
  });
  lower("_histogramdd_from_bin_cts",
        [](V x, IntArrayRef bins, const Range& range, V weights, bool density) {
          return histogram(x, even_edges(x, bins, range), weights, density);
        });
  lower("_histogramdd_from_bin_tensors", [](V x, at::TensorList tensors, V weights, bool density) {
    Values edges;
    for (const Tensor& edge : tensors) edges.push_back(read(edge));
    return histogram(x, edges, weights, density);
  });
});

}  // namespace
}  // namespace tpu::ops
