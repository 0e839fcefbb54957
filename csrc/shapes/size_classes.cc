#include "shapes/size_classes.h"

#include <numeric>

#include "ir/build/builder.h"

namespace tpu::shapes {
namespace {

using namespace ir;

class Classes {
 public:
  explicit Classes(const Trace& trace) : trace_(trace), parents_(trace.numbers().size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  std::vector<int32_t> run() {
    for (int32_t at = 0; at < trace_.size(); ++at) visit(at);
    for (int32_t i = 0; i < std::ssize(parents_); ++i) parents_[i] = root(i);
    return std::move(parents_);
  }

 private:
  // The indices of a node's sizes among the numbers.
  Dims sizes(int32_t position) const {
    Dims indices = all_axes(trace_[position].shape.size());
    for (int64_t& index : indices) index += trace_.first_number(position);
    return indices;
  }

  int32_t root(int64_t i) {
    while (parents_[i] != i) i = parents_[i] = parents_[parents_[i]];
    return static_cast<int32_t>(i);
  }

  // Pair by pair from the first, those that are equal.
  void tie(const Dims& a, const Dims& b) {
    for (int64_t i = 0; i < std::min(a.size(), b.size()); ++i) {
      if (trace_.numbers()[a[i]] == trace_.numbers()[b[i]]) parents_[root(a[i])] = root(b[i]);
    }
  }

  void visit(int32_t at) {
    const Node& node = trace_[at];
    const std::span operands = trace_.operands(at);
    const auto in = [&](size_t i) { return sizes(operands[i]); };
    const Dims out = sizes(at);
    switch (node.op) {
      case Op::Reshape:
        return tie_reshaped(in(0), out);
      case Op::Transpose:
        return tie(select_axes(in(0), node.as<attr::Transpose>().permutation), out);
      case Op::Broadcast:
        return tie(in(0), select_axes(out, node.as<attr::Broadcast>().axes));
      case Op::Reduce:
        return tie(remove_axes(in(0), node.as<attr::Reduce>().axes), out);
      case Op::Matmul:
        return tie_product(node.as<attr::Matmul>(), in(0), in(1), out);
      case Op::RaggedMatmul:
        if (out.size() == 3) return tie({in(0)[0], in(0)[1], in(1)[1]}, {in(1)[0], out[1], out[2]});
        return tie({in(0)[0], in(1)[node.as<attr::Matmul>().transposed_b ? 1 : 2]}, out);
      case Op::Gather:
        for (size_t i = 2; i < operands.size(); ++i) tie(in(1), in(i));
        return tie(gathered_shape(in(0), node.as<attr::Gather>().axes, in(1)), out);
      case Op::Scatter:
        for (size_t i = 3; i < operands.size(); ++i) tie(in(2), in(i));
        tie(gathered_shape(in(0), node.as<attr::Scatter>().axes, in(2)), in(1));
        return tie(in(0), out);
      case Op::Convolve:
        tie({in(0)[1], in(1)[0]}, {in(1)[1], out[1]});
        return tie(remove_axes(in(0), {1}), remove_axes(out, {1}));
      case Op::Sort:
      case Op::ArgPool:
        tie(in(0), in(1));
        return tie(in(0), out);
      case Op::Attention:
        return tie_attention(at);
      case Op::PagedAttention:
        tie({in(2)[0], in(2)[0]}, {in(3)[0], in(4)[0]});
        return tie(in(0), out);
      case Op::PackedMatmul:
        return tie({in(0)[0], in(1)[in(1).size() - 2]}, out);
      case Op::Linalg:
        return tie_linalg(at);
      case Op::Loop:
      case Op::Branch:
        return tie_regions(at);
      case Op::Result:
        return tie_result(at, operands[0]);
      case Op::After:
        return tie(in(0), out);
      default:
        // Elementwise ops, and those that change some axes and keep the others.
        for (size_t i = 0; i < operands.size(); ++i) tie(in(i), out);
    }
  }

  // The axes that come through whole: they are equal, and so is the product of those before them.
  void tie_reshaped(const Dims& from, const Dims& to) {
    const Numbers& numbers = trace_.numbers();
    int64_t before_from = 1, before_to = 1;
    for (int64_t i = 0, j = 0; i < from.size() && j < to.size();) {
      const int64_t a = numbers[from[i]], b = numbers[to[j]];
      if (before_from == before_to && a == b) tie({from[i]}, {to[j]});
      const int64_t end_from = before_from * a, end_to = before_to * b;
      if (end_from <= end_to) before_from *= numbers[from[i++]];
      if (end_to <= end_from) before_to *= numbers[to[j++]];
    }
  }

  void tie_product(const attr::Matmul& product, Dims a, Dims b, const Dims& out) {
    const int64_t rows = out.size() - 2, columns = rows + 1;
    if (product.transposed_a) std::swap(a[rows], a[columns]);
    if (product.transposed_b) std::swap(b[rows], b[columns]);
    tie({a[columns]}, {b[rows]});
    tie(remove_axes(a, {columns}), remove_axes(out, {columns}));
    tie(remove_axes(b, {rows}), remove_axes(out, {rows}));
  }

  Dims attention_output(int32_t at) const {
    Dims output = sizes(trace_.operands(at)[0]);
    output[3] = sizes(trace_.operands(at)[2])[3];
    return output;
  }

  void tie_attention(int32_t at) {
    const auto& attention = trace_[at].as<attr::Attention>();
    const std::span operands = trace_.operands(at);
    const Dims query = sizes(operands[0]), key = sizes(operands[1]);
    tie(remove_axes(query, {2}), remove_axes(key, {2}));
    tie(key.slice(0, 3), sizes(operands[2]));
    if (attention.has_bias) tie({query[0], query[1], query[2], key[2]}, sizes(operands[4]));
    const size_t end = operands.size() - (attention.is_gradient ? 3 : 0);
    if (attention.has_positions)
      tie({query[0], query[2]}, sizes(operands[end - (attention.has_segments ? 3 : 1)]));
    if (attention.has_segments) {
      tie({query[0], query[2]}, sizes(operands[end - 2]));
      tie({key[0], key[2]}, sizes(operands[end - 1]));
    }
    for (const int32_t saved : operands.subspan(end)) tie(attention_output(at), sizes(saved));
  }

  void tie_linalg(int32_t at) {
    using enum attr::Linalg::Kind;
    const auto kind = trace_[at].as<attr::Linalg>().kind;
    const std::span operands = trace_.operands(at);
    const Dims a = sizes(operands[0]);
    const int64_t rows = a.size() - 2;
    if (kind == Cholesky || kind == Eigh || kind == SolveTriangular || kind == SolveLu)
      tie({a[rows]}, {a.back()});
    if (operands.size() > 1) tie(a.slice(0, rows + 1), sizes(operands[1]));
    if (operands.size() > 2) {
      tie(a.slice(0, rows), sizes(operands[2]));
      if (kind == SolveLu) tie({a.back()}, {sizes(operands[2]).back()});
    }
  }

  void tie_regions(int32_t at) {
    const std::span operands = trace_.operands(at);
    const Trace::Region first = trace_.region(at, 0), second = trace_.region(at, 1);
    for (size_t i = 0; i < operands.size(); ++i) {
      tie(sizes(operands[i]), sizes(first.parameters[i]));
      tie(sizes(operands[i]), sizes(second.parameters[i]));
    }
    for (size_t i = 0; i < second.results.size(); ++i)
      tie(sizes(second.results[i]),
          sizes((trace_[at].op == Op::Loop ? operands : first.results)[i]));
  }

  void tie_result(int32_t at, int32_t several) {
    const Node& source = trace_[several];
    const int64_t index = trace_[at].as<attr::Result>().index;
    if (has_regions(source.op)) {
      tie(sizes(at), sizes(trace_.region(several, 1).results[index]));
    } else if (source.op == Op::Attention && !source.as<attr::Attention>().is_gradient) {
      tie(sizes(at), attention_output(several));
    } else if (source.op == Op::Attention && index == 3) {
      tie(sizes(at), sizes(trace_.operands(several)[4]));
    } else if (source.op == Op::Linalg) {
      tie(sizes(at), sizes(trace_.operands(several)[source.operands.size() > 1 ? 1 : 0]));
    } else if (source.op != Op::Call) {
      tie(sizes(at), sizes(trace_.operands(several)[index]));
    }
  }

  const Trace& trace_;
  std::vector<int32_t> parents_;
};

}  // namespace

std::vector<int32_t> find_size_classes(const Trace& trace) { return Classes(trace).run(); }

}  // namespace tpu::shapes
