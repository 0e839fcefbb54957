#include "platform/cpu/convolution.h"

#include <bit>
#include <cmath>
#include <limits>
#include <optional>
#include <unordered_map>

#include "ir/build/math.h"
#include "platform/cpu/kernel_calls.h"

namespace tpu::platform {
namespace {

using namespace ir;

bool kernel_suits(const Node& node) {
  // The gradient of the weights has a tap for each pixel, which XLA does better.
  constexpr int64_t kMostTaps = 256;
  const Value &x = node.operands[0], &weights = node.operands[1];
  return node.dtype == DType::F32 && x.rank() <= 4 && node.as<attr::Convolve>().batch_groups == 1 &&
         weights.numel() / weights.size(0) / weights.size(1) <= kMostTaps &&
         index_dtype(x.numel()) == DType::S32;
}

// `x` as a vector with a number for each channel of `shape`, if that is all that it varies by.
Value per_channel(const Value& x, const Dims& shape) {
  if (x.rank() == 0) return broadcast(x, {shape[1]}, {});
  if (x->op != Op::Broadcast) return {};
  const Value& source = x->operands[0];
  if (source.rank() == 0) return per_channel(source, shape);
  return x->as<attr::Broadcast>().axes.contains(1) && source.numel() == shape[1]
             ? reshape(source, {shape[1]})
             : Value();
}

// max((convolution + before) * scale + after + residual, floor)
struct Fusion {
  const Node* convolution;
  Values operands;
  Value before, scale, after, residual;
  std::optional<float> floor;

  // Takes in `op` with `other` as its second operand, if that comes next in the formula.
  bool absorb(Op op, const Value& other) {
    if (floor) return false;
    if (op == Op::Max && other->op == Op::Constant) {
      floor = std::bit_cast<float>(static_cast<uint32_t>(other->as<attr::Literal>().bits));
      return !std::isnan(*floor);
    }
    if (residual) return false;
    const Value vector = per_channel(other, convolution->shape);
    if (vector && (op == Op::Add || op == Op::Sub)) {
      Value& sum = scale ? after : before;
      sum = sum ? binary(op, sum, vector) : op == Op::Sub ? -vector : vector;
    } else if (vector && op == Op::Mul && !after) {
      scale = scale ? scale * vector : vector;
    } else if (!vector && op == Op::Add && other->op != Op::Broadcast) {
      residual = other;
    } else {
      return false;
    }
    return true;
  }

  Value build() const {
    Values arguments{widen(operands[0]), widen(operands[1])};
    Dims settings;
    for (const Value& optional : {before, scale, after, residual}) {
      settings.push_back(optional ? 1 : 0);
      if (optional) arguments.push_back(optional);
    }
    settings.append(
        {std::bit_cast<int32_t>(floor.value_or(-std::numeric_limits<float>::infinity())),
         convolution->as<attr::Convolve>().channel_groups});
    for (const Slide& s : convolution->as<attr::Convolve>().slides)
      settings.append({s.stride, s.dilation, s.low, s.input_dilation});
    return call_kernel(CpuKernel::Convolve, DType::F32, convolution->shape, arguments, settings);
  }
};

}  // namespace

Value group_by_channels(const Node& node, const Values& operands) {
  if (node.op != Op::Convolve || node.as<attr::Convolve>().batch_groups == 1) return {};
  const Value& x = operands[0];
  const int64_t groups = node.as<attr::Convolve>().batch_groups;
  Dims split = x.shape(), merged = x.shape();
  merged[0] = split[0] /= groups;
  merged[1] *= groups;
  split.insert(0, groups);
  return convolve(reshape(move_axis(reshape(x, split), 0, 1), merged), operands[1],
                  node.as<attr::Convolve>().slides, node.as<attr::Convolve>().precision, groups);
}

Graph use_convolution_kernel(const Graph& graph) {
  const auto uses = count_uses(graph);
  std::unordered_map<const Node*, Fusion> fusions;
  return rewrite(graph, [&](const Node& node, const Values& operands) {
    if (node.op == Op::Convolve && kernel_suits(node))
      return (fusions[&node] = {&node, operands}).build();
    if (!is_elementwise(node.op) || operands.size() != 2) return Value();
    for (int side = 0; side < (node.op == Op::Sub ? 1 : 2); ++side) {
      const auto found = fusions.find(node.operands[side].node());
      if (found == fusions.end() || uses.at(found->first) > 1) continue;
      if (Fusion longer = found->second; longer.absorb(node.op, operands[1 - side]))
        return (fusions[&node] = std::move(longer)).build();
    }
    return Value();
  });
}

}  // namespace tpu::platform
