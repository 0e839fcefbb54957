#include "shapes/close.h"

#include <cmath>

#include "ir/build/math.h"
#include "ir/results.h"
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

// Rebuilds the nodes of a trace, one after another, over parameters in place of its leaves.
class Closer {
 public:
  Closer(const Trace& trace, const Padding& padding, bool poison)
      : trace_(trace),
        poison_(poison),
        symbols_(trace, padding.pattern),
        pack_(
            make(Op::Parameter, DType::U32, {count_words(trace) + std::ssize(padding.capacities)})),
        closed_(trace.size()),
        axes_(symbols_, padding.capacities, unpack()) {}

  Graph run() {
    for (const int32_t at : trace_.inputs())
      graph_.parameters.push_back(closed_[at] = make(Op::Parameter, trace_[at].dtype,
                                                     axes_.capacities(symbols_.shape(at))));
    flags_ = Values(trace_.checks().size(), Value());
    for (const int32_t at : trace_.recording_order()) close_at(at);
    if (pack_.numel() > 0) graph_.parameters.push_back(pack_);
    for (const int32_t at : trace_.output_positions())
      graph_.results.push_back(axes_.compact(closed_[at], symbols_.shape(at)));
    if (!flags_.empty()) graph_.results.push_back(concat(flags_, 0));
    return std::move(graph_);
  }

 private:
  // Closes the scalars, and gives the values of the symbols.
  std::vector<Value> unpack() {
    Unpacker unpacker(pack_);
    for (const int32_t at : trace_.scalars()) closed_[at] = unpacker.next(trace_[at].dtype);
    std::vector<Value> values(symbols_.count());
    for (Value& value : values) value = unpacker.next(DType::S32);
    return values;
  }

  void close_at(int32_t at) {
    const OriginScope origin(trace_[at].origin);
    closed_[at] = close_node(at);
    if (poison_)
      closed_[at] = axes_.mask(closed_[at], symbols_.shape(at), poison_for(trace_[at], at));
  }

  Value close_node(int32_t at) {
    const Node& node = trace_[at];
    Values operands;
    for (const int32_t operand : trace_.operands(at)) operands.push_back(closed_[operand]);
    switch (node.op) {
      case Op::Scalar:
        return closed_[at];
      case Op::Data:
        return axes_.spread(closed_[at], symbols_.shape(at));
      case Op::Check:
        flags_[std::ranges::lower_bound(trace_.checks(), at) - trace_.checks().begin()] =
            reshape(operands[0], {1});
        return operands[0];
      // Padding adds uses of the symbols to a region, so its node is built anew.
      case Op::Loop:
        return tuple(while_loop(
            operands.slice(0, std::ssize(trace_.region(at, 1).results)),
            [&](const Values& state) { return close_region(at, 0, state, operands)[0]; },
            [&](const Values& state) { return close_region(at, 1, state, operands); }));
      case Op::Branch:
        return tuple(branch(
            operands[0], [&] { return close_region(at, 0, {}, operands); },
            [&] { return close_region(at, 1, {}, operands); }));
      default:
        return pad(trace_, at, operands, symbols_, axes_);
    }
  }

  // Its first parameters are the `state`, and the others the rest of the `operands`.
  Values close_region(int32_t at, int64_t index, const Values& state, const Values& operands) {
    const auto [parameters, results] = trace_.region(at, index);
    for (int64_t i = 0; i < operands.size(); ++i)
      closed_[parameters[i]] = i < state.size() ? state[i] : operands[i];
    for (int32_t inner = parameters[0], last = std::ranges::max(results); inner <= last; ++inner) {
      if (trace_.depth(inner) == trace_.depth(parameters[0]) && trace_[inner].op != Op::Parameter)
        close_at(inner);
    }
    Values values;
    for (const int32_t result : results) values.push_back(closed_[result]);
    return values;
  }

  const Trace& trace_;
  bool poison_;
  Symbols symbols_;
  Value pack_;
  std::vector<Value> closed_;
  PaddedAxes axes_;
  Graph graph_;
  Values flags_;
};

}  // namespace

Graph close(const Trace& trace, const Padding* padding, bool poison) {
  const Padding exact{.pattern = padding == nullptr ? trace.numbers() : Pattern()};
  return Closer(trace, padding == nullptr ? exact : *padding, poison).run();
}

int64_t count_words(const Trace& trace) {
  int64_t count = 0;
  for (const int32_t at : trace.scalars()) count += words_of(trace[at].dtype);
  return count;
}

std::vector<uint32_t> pack_scalars(const Trace& trace) {
  std::vector<uint32_t> words;
  words.reserve(trace.scalars().size());
  for (const int32_t at : trace.scalars()) {
    const auto* literal = std::get_if<attr::Literal>(&trace[at].attributes);
    const uint64_t bits =
        literal != nullptr ? literal->bits : (*trace[at].as<attr::Late>().number)();
    words.push_back(static_cast<uint32_t>(bits));
    if (words_of(trace[at].dtype) == 2) words.push_back(static_cast<uint32_t>(bits >> 32));
  }
  return words;
}

}  // namespace tpu::shapes
