#include "ir/build/builder.h"
#include "ir/results.h"

namespace tpu::ir {

Values Attention::build() const {
  require_kind(query.dtype(), info(Op::Attention).accepts);
  TPU_REQUIRE(key.dtype() == query.dtype() && value.dtype() == query.dtype(),
              "expected query, key and value of the same dtype, but got ", info(query.dtype()).name,
              ", ", info(key.dtype()).name, " and ", info(value.dtype()).name);
  TPU_REQUIRE(query.rank() == 4 && key.rank() == 4 && value.rank() == 4 &&
                  key.shape().slice(0, 3) == value.shape().slice(0, 3) &&
                  query.size(0) == key.size(0) && query.size(3) == key.size(3) && key.size(1) > 0 &&
                  query.size(1) % key.size(1) == 0,
              "attention cannot combine query ", query.shape(), ", key ", key.shape(),
              " and value ", value.shape());
  Values operands{query, key, value, scale};
  if (bias) {
    const Dims scores{query.size(0), query.size(1), query.size(2), key.size(2)};
    TPU_REQUIRE(bias.rank() == 4 && broadcast_shapes(bias.shape(), scores) == scores,
                "an attention mask of ", bias.shape(), " does not broadcast to ", scores);
    operands.push_back(bias);
  }
  if (key_count) operands.push_back(key_count);
  if (const auto& [low, high, keep, factor, heads, rows, columns] = dropout; keep)
    operands.append({low, high, keep, factor, heads, rows, columns});
  if (positions) operands.push_back(positions);
  if (query_segments) {
    TPU_REQUIRE((query_segments.shape() == Dims{query.size(0), query.size(2)} &&
                 key_segments.shape() == Dims{key.size(0), key.size(2)}),
                "expected a segment for each query of ", query.shape(), " and each key of ",
                key.shape(), ", but got ", query_segments.shape(), " and ", key_segments.shape());
    operands.append({query_segments, key_segments});
  }
  if (output_grad) operands.append({output, log_sum_exp, output_grad});
  return make_several(Op::Attention, std::move(operands),
                      attr::Attention{.behind = behind,
                                      .ahead = ahead,
                                      .precision = precision,
                                      .has_bias = static_cast<bool>(bias),
                                      .has_key_count = static_cast<bool>(key_count),
                                      .has_dropout = static_cast<bool>(dropout.keep),
                                      .has_positions = static_cast<bool>(positions),
                                      .has_segments = static_cast<bool>(query_segments),
                                      .is_gradient = static_cast<bool>(output_grad),
                                      .has_bias_grad = has_bias_grad});
}

Attention Attention::of(const Node& node, const Values& operands) {
  const auto& pattern = node.as<attr::Attention>();
  Attention attention{.query = operands[0],
                      .key = operands[1],
                      .value = operands[2],
                      .scale = operands[3],
                      .has_bias_grad = pattern.has_bias_grad,
                      .behind = pattern.behind,
                      .ahead = pattern.ahead,
                      .precision = pattern.precision};
  int64_t next = 4;
  if (pattern.has_bias) attention.bias = operands[next++];
  if (pattern.has_key_count) attention.key_count = operands[next++];
  if (pattern.has_dropout) {
    auto& [low, high, keep, factor, heads, rows, columns] = attention.dropout;
    for (Value* x : {&low, &high, &keep, &factor, &heads, &rows, &columns}) *x = operands[next++];
  }
  if (pattern.has_positions) attention.positions = operands[next++];
  if (pattern.has_segments) {
    attention.query_segments = operands[next++];
    attention.key_segments = operands[next++];
  }
  if (pattern.is_gradient) {
    attention.output = operands[next];
    attention.log_sum_exp = operands[next + 1];
    attention.output_grad = operands[next + 2];
  }
  return attention;
}

}  // namespace tpu::ir
