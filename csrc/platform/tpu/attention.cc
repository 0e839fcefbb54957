#include "platform/tpu/attention.h"

#include "ir/build/math.h"
#include "ir/results.h"
#include "lower/attention.h"
#include "lower/paged_attention.h"

namespace tpu::platform {
namespace {

using namespace ir;

bool kernels_take(const Value& x) {
  return (x.dtype() == DType::BF16 || x.dtype() == DType::F32) && x.size(-1) % 32 == 0 &&
         x.size(-1) <= 256;
}

// The kernel reads a mask from memory, so one that repeats along an axis is passed once.
Value without_repeats(const Value& bias) {
  if (!bias || bias->op != Op::Broadcast) return bias;
  Dims shape(4, 1);
  for (const int64_t axis : bias->as<attr::Broadcast>().axes) shape[axis] = bias.size(axis);
  return reshape(bias->operands[0], shape);
}

PallasKernels::Request flash_request(const Attention& in) {
  const DType dtype = in.query.dtype();
  const Dims rows = in.query.shape().slice(0, 3);
  return {.name = "flash",
          .settings = {{"behind", in.behind},
                       {"ahead", in.ahead},
                       {"exact", in.precision != Precision::Default}},
          .arguments = {{"query", in.query},
                        {"key", in.key},
                        {"value", in.value},
                        {"scale", in.scale},
                        {"key_count", in.key_count ? in.key_count
                                                   : integer_constant(in.key.size(2), DType::S32)},
                        {"bias", without_repeats(in.bias)},
                        {"positions", in.positions},
                        {"query_segments", in.query_segments},
                        {"key_segments", in.key_segments},
                        {"output", in.output},
                        {"log_sum_exp", in.log_sum_exp},
                        {"output_grad", in.output_grad}},
          .results = in.output_grad
                         ? types_of(Values{in.query, in.key, in.value})
                         : std::vector<Type>{{dtype, {rows[0], rows[1], rows[2], in.value.size(3)}},
                                             {DType::F32, rows}}};
}

PallasKernels::Request paged_request(const PagedAttention& in) {
  return {.name = "paged",
          .settings = {{"window", in.window}, {"exact", in.precision != Precision::Default}},
          .arguments = {{"query", in.query},
                        {"pages", in.pages},
                        {"table", in.table},
                        {"ends", in.ends},
                        {"lengths", in.lengths},
                        {"scale", in.scale},
                        {"soft_cap", in.soft_cap},
                        {"sinks", in.sinks}},
          .results = types_of(Values{in.query})};
}

}  // namespace

lower::Pass long_attention_pass(PallasKernels& kernels, const std::string& chip) {
  const auto rule = [&kernels, chip](const Node& node, const Values& operands) {
    const Attention in = Attention::of(node, operands);
    if (!lower::is_long(in)) return Value();
    const bool applies =
        kernels_take(in.key) && kernels_take(in.value) && !in.dropout.keep && !in.has_bias_grad;
    const Values results = applies ? kernels.call(flash_request(in), chip) : Values();
    return tuple(results.empty() ? lower::tiled_attention(in) : results);
  };
  return lower::rewriting("tile-long-attention", Op::Attention, rule);
}

lower::Pass paged_attention_pass(PallasKernels& kernels, const std::string& chip) {
  const auto rule = [&kernels, chip](const Node& node, const Values& operands) {
    // The table goes to the chip's scalar memory, of a megabyte.
    constexpr int64_t kLargestTable = 1 << 17;
    const PagedAttention in = PagedAttention::of(node, operands);
    const bool applies = kernels_take(in.query) && in.table.numel() <= kLargestTable &&
                         (in.pages.dtype() == in.query.dtype() ||
                          in.pages.dtype() == DType::F8E4M3FN || in.pages.dtype() == DType::F8E5M2);
    const Values results = applies ? kernels.call(paged_request(in), chip) : Values();
    return results.empty() ? lower::expand_paged_attention(node, operands) : results[0];
  };
  return lower::rewriting("tile-paged-attention", Op::PagedAttention, rule);
}

}  // namespace tpu::platform
