#include "shapes/windows.h"

#include <map>

namespace tpu::shapes {
namespace {

using namespace ir;

// The terms of the axes that a node slides along, and those whose product is its work.
struct Window {
  Dims along, work;
};

Window window_of(const Trace& trace, const Symbols& symbols, int32_t at) {
  const Node& node = trace[at];
  const auto operand = [&](int64_t i) { return symbols.shape(trace.operands(at)[i]); };
  const auto last = [](const Dims& shape, int64_t count) {
    return shape.slice(shape.size() - count, shape.size());
  };
  Window window{.work = symbols.shape(at)};
  if (const auto* convolution = std::get_if<attr::Convolve>(&node.attributes)) {
    window.along = last(operand(0), std::ssize(convolution->slides));
    window.work.append(last(operand(1), node.shape.size() - 1));
  } else if (const auto* pool = std::get_if<attr::Pool>(&node.attributes)) {
    window.along = last(operand(0), std::ssize(pool->slides));
    for (int64_t i = 0; const Slide& slide : pool->slides) {
      const bool global = is_global(slide, node.operands[0].size(i - window.along.size()));
      window.work.push_back(global ? window.along[i] : slide.size);
      ++i;
    }
  } else if (const auto* gather = std::get_if<attr::Gather>(&node.attributes)) {
    // Some taps for each output, along an axis after the batch and the channels.
    constexpr int64_t kWorkOfATap = 8;
    if (gather->axes.size() != 1 || gather->axes[0] < 2 || node.operands[1].rank() != 2) return {};
    window.along = {operand(0)[gather->axes[0]], operand(1)[0]};
    window.work.push_back(kWorkOfATap);
  }
  return window;
}

}  // namespace

Windows::Windows(const Trace& trace, const Symbols& symbols) {
  std::map<Numbers, int64_t> counts;
  for (int32_t at = 0; at < trace.size(); ++at) {
    const Window window = window_of(trace, symbols, at);
    if (std::ranges::none_of(window.along, is_symbol)) continue;
    std::ranges::copy_if(window.along, std::inserter(along, along.end()), is_symbol);
    std::ranges::copy_if(symbols.factors(window.along), std::inserter(sizes, sizes.end()),
                         is_symbol);
    rank = std::max<int64_t>(rank, std::ranges::count_if(window.along, is_symbol));
    Numbers factors;
    int64_t count = 1;
    for (const Term term : symbols.factors(window.work))
      is_symbol(term) ? factors.push_back(term) : void(count *= term);
    std::ranges::sort(factors);
    sizes.insert(factors.begin(), factors.end());
    counts[factors] += count;
  }
  for (const auto& [factors, count] : counts) work.emplace_back(factors).push_back(count);
}

}  // namespace tpu::shapes
