#include "runtime/pending_checks.h"

#include <map>

#include "runtime/buffer.h"

namespace tpu::runtime {

std::vector<PendingChecks> checks_of_outputs(const shapes::Trace& trace,
                                             const std::vector<const ir::Node*>& inputs,
                                             const LaunchPtr& launch) {
  PendingChecks all;
  std::map<std::pair<const Launch*, size_t>, size_t> indices;
  std::vector<uint64_t> bits;
  const auto pending = [&](int32_t position, const PendingCheck& source) {
    const size_t index =
        indices.try_emplace({source.launch.get(), source.check}, all.size()).first->second;
    if (index == all.size()) all.push_back(source);
    bits.resize(trace.size());
    // Checks beyond 63 share a bit, so one may spoil an output that only needs another.
    bits[position] |= uint64_t{1} << std::min<size_t>(index, 63);
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const PendingCheck& inherited : data_of(inputs[i]).pending_checks) {
      if (inherited.launch->may_violate(inherited.check)) pending(trace.inputs()[i], inherited);
    }
  }
  for (size_t i = 0; i < trace.checks().size(); ++i) pending(trace.checks()[i], {launch, i});

  std::vector<PendingChecks> pending_checks(trace.outputs().size());
  if (all.empty()) return pending_checks;
  for (int32_t at = 0; at < trace.size(); ++at) {
    for (const int32_t operand : trace.operands(at)) bits[at] |= bits[operand];
  }
  for (size_t output = 0; output < pending_checks.size(); ++output) {
    const uint64_t own = bits[trace.output_positions()[output]];
    bool violated = false;
    for (size_t i = 0; i < all.size() && own != 0 && !violated; ++i) {
      if ((own >> std::min<size_t>(i, 63) & 1) == 0) continue;
      pending_checks[output].push_back(all[i]);
      // One certain error is enough, and keeps the list from growing step after step.
      violated = all[i].launch->violates(all[i].check);
    }
  }
  return pending_checks;
}

}  // namespace tpu::runtime
