#include "ir/build/packed_matmul.h"

#include <bit>

#include "ir/build/math.h"

namespace tpu::ir {
namespace {

// A gather of single elements would be slow on a TPU, and would not fuse.
Value look_up(const std::vector<float>& book, const Value& code) {
  Values options;
  for (const float number : book) options.push_back(constant(number, DType::F32));
  for (int bit = 1; options.size() > 1; bit *= 2) {
    const Value is_set = (code & bit) != 0;
    Values halved;
    for (int64_t i = 0; i < options.size(); i += 2)
      halved.push_back(where(is_set, options[i + 1], options[i]));
    options = std::move(halved);
  }
  return options[0];
}

// Each element along `axis` that many times, up to `size`.
Value repeat(const Value& x, int64_t axis, int64_t times, int64_t size) {
  if (x.size(axis) == 1) return x;
  Dims split = x.shape(), merged = x.shape();
  split.insert(axis + 1, times);
  merged[axis] *= times;
  const Value repeated = broadcast(x, split, remove_axes(all_axes(split.size()), {axis + 1}));
  return narrow(reshape(repeated, merged), axis, 0, size);
}

}  // namespace

void PackedWeights::verify() const {
  const DType dtype = codes.dtype();
  TPU_REQUIRE((codes.rank() == 2 || codes.rank() == 3) && width(dtype) == 1 &&
                  (bits == 4 || bits == 8) && is(dtype, bits == 4 ? kInteger : kInteger | kFloat),
              "expected matrices of bytes with integers of 4 or 8 bits, or with float8, but got ",
              info(dtype).name, codes.shape(), " with ", bits, " bits");
  TPU_REQUIRE(group > 0 && group % codes_per_byte() == 0 && block_rows > 0, "codes of ", bits,
              " bits cannot share a scale in blocks of ", Dims{block_rows, group});
  Dims blocks = codes.shape();
  blocks[codes.rank() - 2] = (outputs() + block_rows - 1) / block_rows;
  blocks.back() = (depth() + group - 1) / group;
  for (const Value& x : {scales, offsets ? offsets : scales}) {
    TPU_REQUIRE(x.shape() == blocks, "expected scales and offsets of ", blocks, ", but got ",
                x.shape());
  }
  TPU_REQUIRE(code_book.empty() || (bits == 4 && dtype == DType::U8 && code_book.size() == 16),
              "expected a code book of 16 numbers for unsigned codes of 4 bits, but got ",
              code_book.size(), " for ", bits, " bits of ", info(dtype).name);
}

Value PackedWeights::numbers(int64_t place, DType dtype) const {
  const Value code = bits == 8 ? codes : ((place == 0) == high_first ? codes : codes << 4) >> 4;
  if (!code_book.empty()) return convert(look_up(code_book, code), dtype);
  return is(code.dtype(), kUnsigned) ? convert(code, dtype) - (1 << (bits - 1))
                                     : convert(code, dtype);
}

Value PackedWeights::weights(int64_t place, DType dtype) const {
  const int64_t last = codes.rank() - 1;
  const auto spread = [&](const Value& x) {
    return repeat(repeat(convert(x, wide(dtype)), last - 1, block_rows, outputs()), last,
                  group / codes_per_byte(), codes.size(last));
  };
  const Value scaled = numbers(place, wide(dtype)) * spread(scales);
  return convert(offsets ? scaled + spread(offsets) : scaled, dtype);
}

Value PackedWeights::unpack(DType dtype) const {
  verify();
  if (bits == 8) return weights(0, dtype);
  const int64_t rank = codes.rank();
  Dims shape = codes.shape();
  shape.back() = depth();
  return reshape(
      concat({unsqueeze(weights(0, dtype), rank), unsqueeze(weights(1, dtype), rank)}, rank),
      shape);
}

Value PackedMatmul::build() const {
  require_kind(x.dtype(), info(Op::PackedMatmul).accepts);
  weights.verify();
  TPU_REQUIRE(x.rank() == 2 && x.size(1) == weights.depth(), "cannot multiply ", x.shape(),
              " by weights of ", Dims{weights.outputs(), weights.depth()});
  TPU_REQUIRE(sizes ? weights.codes.rank() == 3 && sizes.shape() == Dims{weights.codes.size(0)}
                    : weights.codes.rank() == 2,
              "expected one count of rows for each matrix of ", weights.codes.shape());
  const Dims shape{x.size(0), weights.outputs()};
  if (x.numel() == 0 || weights.codes.numel() == 0) return zeros(shape, wide(x.dtype()));
  Values operands{x, weights.codes, weights.scales};
  if (weights.offsets) operands.push_back(weights.offsets);
  if (sizes) operands.push_back(convert(sizes, DType::S32));
  Numbers book;
  for (const float number : weights.code_book) book.push_back(std::bit_cast<int32_t>(number));
  return make(Op::PackedMatmul, wide(x.dtype()), shape, std::move(operands),
              attr::PackedMatmul{.bits = weights.bits,
                                 .group = weights.group,
                                 .block_rows = weights.block_rows,
                                 .precision = precision,
                                 .high_first = weights.high_first,
                                 .has_offsets = static_cast<bool>(weights.offsets),

                                 .is_ragged = static_cast<bool>(sizes),
                                 .code_book = std::move(book)});
}

PackedMatmul PackedMatmul::of(const Node& node, const Values& operands) {
  const auto& format = node.as<attr::PackedMatmul>();
  std::vector<float> book;
  for (const int64_t bits : format.code_book)
    book.push_back(std::bit_cast<float>(static_cast<int32_t>(bits)));
  int64_t next = 3;
  const auto optional = [&](bool is_there) { return is_there ? operands[next++] : Value(); };
  return {.x = operands[0],
          .weights = {.codes = operands[1],
                      .scales = operands[2],
                      .offsets = optional(format.has_offsets),
                      .code_book = std::move(book),
                      .bits = format.bits,
                      .group = format.group,
                      .block_rows = format.block_rows,
                      .high_first = format.high_first},
          .sizes = optional(format.is_ragged),
          .precision = format.precision};
}

}  // namespace tpu::ir
