#include "platform/tpu/tpu.h"

#include "host/settings.h"
#include "lower/expand.h"
#include "platform/tpu/attention.h"
#include "platform/tpu/libtpu_variables.h"
#include "platform/tpu/long_rows.h"

namespace tpu::platform {

void Tpu::claim_chips(const std::optional<Placement>& rank) {
  TPU_REQUIRE(!host_chips().empty(),
              "TORCH_TPU_PLATFORM is tpu, but this host has no TPU chips. Unset it to run on the "
              "CPU, and set TORCH_TPU_VERIFY=v6e-1 to compile for a TPU as well");
  for (const auto& [name, value] : rank ? libtpu_variables(*rank, host_chips(), settings::text)
                                        : libtpu_variables(host_chips(), settings::text))
    setenv(name.c_str(), value.c_str(), /*replace=*/1);
  std::vector<Chip> wanted;
  for (const int chip : visible_chips(host_chips(), settings::text))
    wanted.push_back(host_chips()[chip]);
  require_free(wanted);
}

pjrt::Options Tpu::client_options() { return {{"max_inflight_computations", int64_t{32}}}; }

std::optional<int> Tpu::only_chip() {
  const std::vector<int> visible = visible_chips(host_chips(), settings::text);
  return visible.size() == 1 ? std::optional(visible[0]) : std::nullopt;
}

lower::Passes Tpu::passes() const {
  using namespace lower;
  return between_common_passes(
      {long_attention_pass(pallas_, chip_), paged_attention_pass(pallas_, chip_),
       rewriting("expand-packed-products", ir::Op::PackedMatmul, expand_packed_matmul),
       rewriting("separate-long-rows", separate_long_rows),
       rewriting("expand-long-products", ir::Op::Matmul, expand_long_matmul)});
}

}  // namespace tpu::platform
