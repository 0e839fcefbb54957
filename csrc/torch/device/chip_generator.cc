#include "torch/device/chip_generator.h"

#include <bit>

#include "host/settings.h"
#include "ir/build/builder.h"

namespace tpu::device {
namespace {

using namespace ir;

// A power of two, or three quarters of one.
int64_t bucket_of(int64_t size) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  return size <= power / 4 * 3 ? power / 4 * 3 : power;
}

std::shared_ptr<const Foreign> generator_of(const Dims& shape) {
  const std::string type = str("tensor<", join(shape, "x"), "xui32>");
  const auto id = static_cast<int64_t>(Hash().add("chip generator").add(type).word() >> 1);
  const std::string text =
      str("func.func private @", Foreign::symbol(id), "(%seed: tensor<2xui64>) -> ", type, " {\n",
          "  %state, %bits = stablehlo.rng_bit_generator %seed, algorithm = DEFAULT : ",
          "(tensor<2xui64>) -> (tensor<2xui64>, ", type, ")\n  return %bits : ", type, "\n}\n");
  return std::make_shared<Foreign>(Foreign{id, text, text});
}

}  // namespace

bool uses_chip_generator() {
  static const bool is_chosen = settings::chip_generator();
  return is_chosen;
}

// Where a word falls depends on the shape that is generated. So that follows from the real sizes
// alone, and a recomputed layer gets the same mask however it is padded.
Value chip_bits(const Value& seed, const Dims& shape) {
  Dims whole = shape;
  for (int64_t& size : whole) size = bucket_of(size);
  const Value state = bitcast(reshape(seed, {2, 2}), DType::U64);
  return slice(call(generator_of(whole), {state}, {{DType::U32, whole}})[0], Dims(shape.size(), 0),
               shape);
}

}  // namespace tpu::device
