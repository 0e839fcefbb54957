// The state is a seed and a count of draws, both on the host. So random numbers depend neither
// on where programs are cut nor on how they are padded.
#include "torch/device/generator.h"

#include <ATen/EmptyTensor.h>

#include "ir/build/builder.h"
#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/tensor/tape.h"

namespace tpu::device {
namespace {

// The finaliser of SplitMix64, a bijection.
uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t key_at(uint64_t seed, uint64_t offset) {
  return scramble(scramble(seed) + offset * 0x9e3779b97f4a7c15);
}

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kTpu, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {.seed = seed}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  // Checkpoints hold this, so its layout is fixed: two little-endian words, as on CUDA.
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "expected an RNG state of ", sizeof state_,
                " bytes for device \"tpu\", but got ", bytes.numel());
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

 private:
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  State state_;
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(resolve_device(device));
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex i = 0; i < runtime::kMostDevices; ++i)
      all->push_back(at::make_generator<Generator>(i));
    return all;
  }();
  return generators.at(resolve_device(device));
}

uint64_t next_random_key(const std::optional<at::Generator>& generator, c10::DeviceIndex device) {
  // Code written for CUDA expects offsets to be multiples of four.
  constexpr uint64_t kStep = 4;
  at::Generator source = generator && generator->defined() ? *generator : default_generator(device);
  TORCH_CHECK(source.device().type() == kTpu,
              "Expected a 'tpu' device type for generator but found '", source.device().type(),
              "'");
  const std::scoped_lock lock(source.mutex());
  const uint64_t offset = source.get_offset() + kStep;
  source.set_offset(offset);
  return key_at(source.current_seed(), offset);
}

ir::Values random_key(const std::optional<at::Generator>& generator, c10::DeviceIndex device) {
  runtime::Executor& executor = runtime::Executor::current();
  Tape* const tape = Tape::current();
  if (tape == nullptr || tape->purpose != Tape::Purpose::Graph)
    return executor.random_key([=] { return next_random_key(generator, device); });

  // The generator really advances, so that code may rewind it, as activation checkpointing does.
  const at::Generator source =
      generator && generator->defined() ? *generator : default_generator(device);
  const Tape::Draws& draws = tape->draws_of(source);
  TORCH_CHECK(source.current_seed() == draws.seed,
              "a generator cannot be seeded while a graph is being captured");
  next_random_key(source, device);
  return executor.random_key(
      [state = draws.state, distance = source.get_offset() - draws.first_offset] {
        return key_at((*state)[0], (*state)[1] + distance);
      });
}

}  // namespace tpu::device
