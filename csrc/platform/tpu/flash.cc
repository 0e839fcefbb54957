#include "platform/tpu/flash.h"

#include "ir/build/math.h"
#include "support/text.h"

namespace tpu::target {
namespace {

using namespace ir;

std::atomic<FlashExporter> exporter{nullptr};
std::atomic<FlashMode> mode{FlashMode::On};

bool kernel_applies(const Attention& in) {
  const auto fits = [](const Value& x) { return x.size(3) % 32 == 0 && x.size(3) <= 256; };
  return (in.query.dtype() == DType::BF16 || in.query.dtype() == DType::F32) && fits(in.key) &&
         fits(in.value);
}

// The kernel reads a mask from memory, so one that repeats along an axis is passed once.
Value without_repeats(const Value& bias) {
  if (bias->op != Op::Broadcast) return bias;
  Dims shape(4, 1);
  for (const int64_t axis : bias->as<attr::Broadcast>().axes) shape[axis] = bias.size(axis);
  return reshape(bias->operands[0], shape);
}

}  // namespace

void set_flash_exporter(FlashExporter new_exporter) { exporter = new_exporter; }
void set_flash_mode(FlashMode new_mode) { mode = new_mode; }

Values flash_attention(const Attention& in, bool for_tpu) {
  const bool wanted = mode == FlashMode::Interpreted || (mode == FlashMode::On && for_tpu);
  if (!wanted || exporter == nullptr || !kernel_applies(in)) return {};

  std::vector<std::string> request{str("behind=", in.behind), str("ahead=", in.ahead),
                                   str("exact=", in.precision == Precision::Default ? 0 : 1),
                                   str("interpreted=", mode == FlashMode::Interpreted ? 1 : 0)};
  Values arguments;
  const auto pass = [&](std::string_view name, const Value& x) {
    if (!x) return;
    request.push_back(str(name, '=', info(x.dtype()).mlir_name, ':', join(x.shape(), ",")));
    arguments.push_back(x);
  };
  pass("query", in.query);
  pass("key", in.key);
  pass("value", in.value);
  pass("scale", in.scale);
  pass("key_count", in.key_count ? in.key_count : integer_constant(in.key.size(2), DType::S32));
  if (in.bias) pass("bias", without_repeats(in.bias));
  pass("query_segments", in.query_segments);
  pass("key_segments", in.key_segments);
  pass("output", in.output);
  pass("log_sum_exp", in.log_sum_exp);
  pass("output_grad", in.output_grad);
  const auto function = exporter.load()(request);
  if (!function) return {};

  const DType dtype = in.query.dtype();
  if (in.output_grad) {
    return call(function, arguments,
                {{dtype, in.query.shape()}, {dtype, in.key.shape()}, {dtype, in.value.shape()}});
  }
  const Dims rows = in.query.shape().slice(0, 3);
  return call(function, arguments,
              {{dtype, {rows[0], rows[1], rows[2], in.value.size(3)}}, {DType::F32, rows}});
}

}  // namespace tpu::target
