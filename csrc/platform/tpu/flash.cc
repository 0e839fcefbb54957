#include "platform/tpu/flash.h"

#include "host/disk_cache.h"
#include "host/machine.h"
#include "host/settings.h"
#include "host/subprocess.h"
#include "ir/build/math.h"
#include "ir/results.h"
#include "lower/attention.h"
#include "support/text.h"

namespace tpu::platform {
namespace {

using namespace ir;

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

Hash FlashKernels::fingerprint() const {
  Hash hash;
  for (const std::string& file : exporter_.files) hash.add(host::library_fingerprint(file));
  return hash;
}

lower::Pass FlashKernels::long_attention_pass(bool for_tpu) {
  return lower::rewriting(
      "tile-long-attention", Op::Attention,
      [this, for_tpu](const Node& node, const Values& operands) {
        const Attention attention = Attention::of(node, operands);
        if (!lower::is_long(attention)) return Value();
        const Values results = attend(attention, for_tpu);
        return tuple(results.empty() ? lower::tiled_attention(attention) : results);
      });
}

std::shared_ptr<const Foreign> FlashKernels::find_or_export(
    const std::vector<std::string>& arguments) {
  const Hash key = fingerprint().add(join(arguments));
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = exported_.find(key); found != exported_.end()) return found->second;
  }
  const auto function = run_exporter(key, arguments);
  const std::scoped_lock lock(mutex_);
  return exported_[key] = function;
}

// JAX runs in a process of its own, so that a cut never needs Python's lock. What it exports is
// kept in the disk cache.
std::shared_ptr<const Foreign> FlashKernels::run_exporter(
    const Hash& key, const std::vector<std::string>& arguments) {
  const auto id = static_cast<int64_t>(key.word() >> 1);
  host::DiskCache disk(settings::cache_directory(), settings::cache_bytes(), {},
                       [this](std::string text) { reports_.warn(std::move(text)); });
  std::optional<std::string> text = disk.read(key);
  if (!text) {
    std::vector<std::string> command = exporter_.command;
    command.push_back(Foreign::symbol(id));
    command.insert(command.end(), arguments.begin(), arguments.end());
    try {
      text = host::output_of(std::move(command));
    } catch (const Error& error) {
      reports_.warn(
          str("JAX could not export the flash attention kernel, so attention is plain StableHLO: ",
              error.what()));
      return nullptr;
    }
    disk.write(key, *text);
  }
  return std::make_shared<Foreign>(Foreign{id, *text, *text});
}

Values FlashKernels::attend(const Attention& in, bool for_tpu) {
  const Mode mode = mode_;
  const bool wanted = mode == Mode::Interpreted || (mode == Mode::On && for_tpu);
  if (!wanted || exporter_.command.empty() || !kernel_applies(in)) return {};

  std::vector<std::string> request{str("behind=", in.behind), str("ahead=", in.ahead),
                                   str("exact=", in.precision == Precision::Default ? 0 : 1),
                                   str("interpreted=", mode == Mode::Interpreted ? 1 : 0)};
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
  const auto function = find_or_export(request);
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

}  // namespace tpu::platform
