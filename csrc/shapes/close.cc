#include "shapes/close.h"

#include <cmath>

#include "ir/build/math.h"
#include "shapes/pad.h"

namespace tpu::shapes {

using namespace ir;

namespace {

int64_t words_of(DType dtype) { return width(dtype) / 4; }

// Reads the packed scalars back, in the order in which they were packed.
class Unpacker {
 public:
  explicit Unpacker(Value pack) : pack_(std::move(pack)) {}

  Value next(DType dtype) {
    const Value words = narrow(pack_, 0, position_, words_of(dtype));
    position_ += words_of(dtype);
    return bitcast(words_of(dtype) == 1 ? reshape(words, {}) : words, dtype);
  }

 private:
  Value pack_;
  int64_t position_ = 0;
};

Value poison_for(const Node& node, int32_t position) {
  if (is(node.dtype, kInexact)) return constant(NAN, node.dtype);
  return position % 2 == 0 ? highest(node.dtype) : lowest(node.dtype);
}

}  // namespace

Graph close(const Trace& trace, const Padding* padding, bool poison) {
  const Padding exact{.pattern = padding == nullptr ? trace.numbers() : Pattern()};
  const Padding& chosen = padding == nullptr ? exact : *padding;
  const Symbols symbols(trace, chosen.pattern);

  const int64_t words = std::ssize(pack_scalars(trace)) + std::ssize(chosen.capacities);
  const Value pack = make(Op::Parameter, DType::U32, {words});
  Unpacker unpacker(pack);
  std::vector<Value> closed(trace.size());
  for (const int32_t at : trace.scalars()) closed[at] = unpacker.next(trace[at].dtype);
  std::vector<Value> symbol_values(symbols.count());
  for (Value& value : symbol_values) value = unpacker.next(DType::S32);
  const PaddedAxes axes(symbols, chosen.capacities, std::move(symbol_values));

  Graph graph;
  Values flags;
  for (int32_t at = 0; at < trace.size(); ++at) {
    const Node* node = &trace[at];
    const OriginScope origin(node->origin);
    const Dims shape = symbols.shape(at);
    Values operands;
    for (const int32_t operand : trace.operands(at)) operands.push_back(closed[operand]);
    Value& result = closed[at];
    if (node->op == Op::Data) {
      graph.parameters.push_back(make(Op::Parameter, node->dtype, axes.capacities(shape)));
      result = axes.spread(graph.parameters.back(), shape);
    } else if (node->op == Op::Check) {
      flags.push_back(reshape(operands[1], {1}));
      result = operands[0];
    } else if (node->op != Op::Scalar) {
      result = pad(trace, at, operands, symbols, axes);
    }
    if (poison && node->op != Op::Carried) result = axes.mask(result, shape, poison_for(*node, at));
  }

  if (words > 0) graph.parameters.push_back(pack);
  for (const int32_t at : trace.output_positions())
    graph.results.push_back(axes.compact(closed[at], symbols.shape(at)));
  if (!flags.empty()) graph.results.push_back(concat(flags, 0));
  return graph;
}

std::vector<uint32_t> pack_scalars(const Trace& trace) {
  std::vector<uint32_t> words;
  words.reserve(trace.scalars().size());
  for (const int32_t at : trace.scalars()) {
    const uint64_t bits = trace[at].as<attr::Literal>().bits;
    words.push_back(static_cast<uint32_t>(bits));
    if (words_of(trace[at].dtype) == 2) words.push_back(static_cast<uint32_t>(bits >> 32));
  }
  return words;
}

}  // namespace tpu::shapes
