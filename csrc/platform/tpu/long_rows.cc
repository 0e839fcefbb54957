#include "platform/tpu/long_rows.h"

#include "ir/build/math.h"

namespace tpu::platform {
namespace {

using namespace ir;

int64_t row_count(const Dims& shape) { return product(shape.slice(0, shape.size() - 1)); }

bool has_long_rows(const Dims& shape) {
  constexpr int64_t kLongRow = 1 << 18, kMostRows = 256;
  return shape.size() > 1 && shape.back() >= kLongRow && row_count(shape) > 1 &&
         row_count(shape) <= kMostRows;
}

// Of a matrix. Where that was joined from rows or columns, they are taken instead.
Value row_of(const Value& x, int64_t row) {
  if (x->op == Op::Concat && x->as<attr::Concat>().axis == 0 && x->operands.size() == x.size(0))
    return reshape(x->operands[row], {x.size(1)});
  if (x->op != Op::Concat || x->as<attr::Concat>().axis == 0)
    return reshape(narrow(x, 0, row, 1), {x.size(1)});
  Values parts;
  for (const Value& part : x->operands) parts.push_back(row_of(part, row));
  return concat(parts, 0);
}

Value stack(int64_t count, const std::function<Value(int64_t)>& row) {
  Values rows;
  for (int64_t i = 0; i < count; ++i) rows.push_back(unsqueeze(row(i), 0));
  return concat(rows, 0);
}

Value join_rows(const Value& x) {
  if (!has_long_rows(x.shape())) return flatten(x);
  const Value matrix = reshape(x, {row_count(x.shape()), x.size(-1)});
  Values rows;
  for (int64_t i = 0; i < matrix.size(0); ++i) rows.push_back(row_of(matrix, i));
  return concat(rows, 0);
}

}  // namespace

bool changes_long_rows(const Node& node) {
  if (node.op != Op::Reshape) return false;
  const Dims& from = node.operands[0].shape();
  return (has_long_rows(from) || has_long_rows(node.shape)) && from.back() != node.shape.back();
}

Value separate_long_rows(const Node& node, const Values& operands) {
  if (operands.empty() || product(node.shape) == 0) return {};
  const Value& x = operands[0];
  if (node.op == Op::Slice && x.rank() == 2 && x->op == Op::Concat && has_long_rows(x.shape())) {
    const Dims& start = node.as<attr::Offsets>().start;
    return stack(node.shape[0], [&](int64_t i) {
      return narrow(row_of(x, start[0] + i), 0, start[1], node.shape[1]);
    });
  }
  if (!changes_long_rows(node)) return {};
  const Value flat = join_rows(x);
  if (!has_long_rows(node.shape)) return reshape(flat, node.shape);
  const int64_t length = node.shape.back();
  return reshape(
      stack(row_count(node.shape), [&](int64_t i) { return narrow(flat, 0, i * length, length); }),
      node.shape);
}

}  // namespace tpu::platform
