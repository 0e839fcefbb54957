#include "platform/verifier.h"

#include "host/settings.h"
#include "platform/cuda/cuda.h"
#include "platform/platforms.h"
#include "platform/tpu/refusals.h"
#include "platform/tpu/slices.h"

namespace tpu::platform {

bool Verifier::is_on() const { return keeps_texts_ || settings::verify(); }

void Verifier::require_compiler() const {
  const auto target = settings::verify();
  if (!target) return;
  if (*target != Cuda::kTarget) Slice::find(*target);
  platforms_.plugin_path(*target == Cuda::kTarget ? "cuda" : "tpu");
}

void Verifier::verify(const ir::Graph& graph, const std::vector<int64_t>& donations,
                      const std::vector<int64_t>& ranks) {
  if (keeps_texts_) keep_text(graph, donations);
  const auto target = settings::verify();
  const bool is_gpu = target == Cuda::kTarget;
  // Between GPUs, no program has collectives.
  if (!target || (is_gpu && !ranks.empty())) return;
  if (!ranks.empty()) {
    const int64_t devices = Slice::find(*target).devices;
    TPU_REQUIRE(std::ranges::max(ranks) < devices, "a collective of the ranks ", ranks,
                " does not fit the ", devices, " device(s) of ", *target,
                ". Set TORCH_TPU_VERIFY to a larger slice, such as v6e-8");
  }
  const OfflineCompiler& compiler = platforms_.compiler(*target);
  try {
    const int64_t bytes = compiler.compile(graph, donations, ranks).temporary_bytes;
    most_temporary_bytes_ = std::max(most_temporary_bytes_.load(), bytes);
  } catch (const Error& error) {
    throw Error(error.kind(),
                str("the ", is_gpu ? "GPU" : "TPU", " compiler refused a program for ", *target,
                    " (TORCH_TPU_VERIFY): ", error.what()));
  }
}

void Verifier::keep_text(const ir::Graph& graph, const std::vector<int64_t>& donations) {
  ir::Graph lowered;
  std::string text = platforms_.tpu().to_stablehlo(
      graph, donations, [&](std::string_view /*title*/, const ir::Graph& each) { lowered = each; });
  require_libtpu_accepts(lowered);
  const std::scoped_lock lock(mutex_);
  texts_.push_back(std::move(text));
}

bool Verifier::is_new(const Hash& key) {
  const std::scoped_lock lock(mutex_);
  return seen_.insert(key).second;
}

std::vector<std::string> Verifier::take_tpu_texts() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(texts_, {});
}

}  // namespace tpu::platform
