#include "ir/results.h"

#include "ir/graph.h"

namespace tpu::ir {
namespace {

std::vector<Type> attention_types(const Node& node) {
  if (const auto& form = node.as<attr::Attention>(); form.is_gradient) {
    Values inputs = node.operands.slice(0, 3);
    if (form.has_bias_grad) inputs.push_back(node.operands[4]);
    return types_of(inputs);
  }
  const Value &query = node.operands[0], &value = node.operands[2];
  const Dims rows = query.shape().slice(0, 3);
  return {{query.dtype(), {rows[0], rows[1], rows[2], value.size(3)}}, {wide(query.dtype()), rows}};
}

std::vector<Type> linalg_types(const Node& node) {
  using enum attr::Linalg::Kind;
  const auto& form = node.as<attr::Linalg>();
  if (form.applies_factors()) return types_of(Values{node.operands[1]});
  const Value& a = node.operands[0];
  const int64_t m = a.size(-2), n = a.size(-1), k = std::min(m, n);
  const auto matrix = [&](DType dtype, int64_t rows, int64_t columns) {
    Dims shape = a.shape().slice(0, a.rank() - 2);
    shape.append({rows, columns});
    return Type{dtype, shape};
  };
  const Type same = matrix(a.dtype(), m, n), values = matrix(real_dtype(a.dtype()), 1, k);
  if (form.kind == Cholesky) return {same};
  if (form.kind == Lu) return {same, matrix(DType::S32, 1, k)};
  if (form.kind == Householder) return {same, matrix(a.dtype(), 1, k)};
  if (!form.has_vectors) return {values};
  if (form.kind == Eigh) return {values, same};
  return {values, matrix(a.dtype(), m, form.is_full ? m : k),
          matrix(a.dtype(), form.is_full ? n : k, n)};
}

}  // namespace

std::vector<Type> result_types(const Node& node) {
  switch (node.op) {
    case Op::Sort:
    case Op::Tuple:
      return types_of(node.operands);
    case Op::Attention:
      return attention_types(node);
    case Op::Linalg:
      return linalg_types(node);
    case Op::Loop:
      return types_of(node.as<attr::Loop>().body->results);
    case Op::Branch:
      return types_of(node.as<attr::Branch>().if_true->results);
    case Op::Call:
      return node.as<attr::Call>().results;
    default:
      fail(info(node.op).name, " does not have several results");
  }
}

Values make_several(Op op, Values operands, Attributes attributes) {
  const Value several = make(op, DType::Bool, {}, std::move(operands), std::move(attributes));
  Values results;
  for (auto& [dtype, shape] : result_types(*several.node()))
    results.push_back(
        make(Op::Result, dtype, std::move(shape), {several}, attr::Result{results.size()}));
  return results;
}

Value result(const Value& several, int64_t index) {
  std::vector<Type> types = result_types(*several.node());
  TPU_REQUIRE(index >= 0 && index < std::ssize(types), info(several->op).name, " has no result ",
              index);
  if (several->op == Op::Tuple) return several->operands[index];
  return make(Op::Result, types[index].dtype, std::move(types[index].shape), {several},
              attr::Result{index});
}

Value tuple(Values values) { return make(Op::Tuple, DType::Bool, {}, std::move(values)); }

}  // namespace tpu::ir
