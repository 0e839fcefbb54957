#include "blocks/costs.h"

#include <numeric>

namespace tpu::blocks {
namespace {

using namespace ir;

// A buffer costs about as much as this many of its bytes.
constexpr double kBytesPerBuffer = 4 << 10;
// A value whose next use is further away is stored wherever the cuts fall.
constexpr int32_t kHorizon = 128;

// An update happens in place.
double written_bytes(const Node& node) {
  const bool updates =
      node.op == Op::Update || node.op == Op::DynamicUpdate || node.op == Op::Scatter;
  return static_cast<double>(updates ? node.operands[1].bytes() : bytes_of(node));
}

double read_bytes(const Node& node) {
  const bool reads_more = node.op == Op::Matmul || node.op == Op::RaggedMatmul ||
                          node.op == Op::PackedMatmul || node.op == Op::Convolve ||
                          node.op == Op::Reduce || node.op == Op::Pool ||
                          has_several_results(node.op);
  double bytes = 0;
  for (const Value& operand : node.operands)
    bytes += reads_more ? static_cast<double>(operand.bytes()) : 0;
  return bytes;
}

}  // namespace

Costs::Costs(const Sequence& sequence)
    : sums_(1), crossing_(sequence.size() + 1), may_cut_(sequence.size() + 1, true) {
  std::vector<int32_t> latest_use(sequence.size());
  std::iota(latest_use.begin(), latest_use.end(), 0);
  for (int32_t item = 0; item < sequence.size(); ++item) {
    const Node& node = sequence.trace()[sequence.position(item)];
    may_cut_[item] = node.op != Op::Result;
    double size =
        node.op == Op::Concat ? std::max(static_cast<double>(node.operands.size()) / 2, 1.0) : 1;
    for (const Graph* region : regions_of(node))
      size += static_cast<double>(all_nodes(*region).size()) / 2;
    const Sums& before = sums_.back();
    sums_.push_back(
        {.size = before.size + size,
         .work = before.work + size + (written_bytes(node) + read_bytes(node)) / kBytesPerWork,
         .bytes = before.bytes + written_bytes(node) + kBytesPerBuffer});
    sequence.for_each_source(sequence.position(item), [&](int32_t source) {
      const int32_t made = sequence.item(source);
      if (made < 0 || item - made > kHorizon) return;
      const double bytes = written_bytes(sequence.trace()[source]) + kBytesPerBuffer;
      crossing_[std::exchange(latest_use[made], item) + 1] += bytes;
      crossing_[item + 1] -= bytes;
    });
  }
  std::partial_sum(crossing_.begin(), crossing_.end(), crossing_.begin());
}

}  // namespace tpu::blocks
