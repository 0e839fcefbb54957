#include "platform/tpu/refusals.h"

#include "ir/print.h"
#include "platform/tpu/long_rows.h"
#include "support/error.h"

namespace tpu::platform {
namespace {

using namespace ir;

std::string_view objection_to(const Node& node) {
  if (node.op == Op::Matmul && is(node.dtype, kInteger) && width(node.dtype) == 8)
    return "a product of 64-bit integers";
  if (node.op == Op::Scan && node.as<attr::Scan>().combiner == Op::LogAddExp)
    return "a window that reduces with logaddexp";
  if (node.op == Op::Collective && node.as<Collective>().reduces()) {
    const Op combiner = node.as<Collective>().combiner;
    if (width(node.dtype) > 4) return "a reduction across chips in more than 32 bits";
    if (combiner != Op::Add && combiner != Op::Max && combiner != Op::Min)
      return "a reduction across chips that is no sum, maximum or minimum";
  }
  return changes_long_rows(node) ? "a reshape to or from a few very long rows" : "";
}

}  // namespace

void require_libtpu_accepts(const Graph& graph) {
  for (const Node* node : all_nodes(graph)) {
    const std::string_view objection = objection_to(*node);
    TPU_REQUIRE(objection.empty(), "libtpu is known not to compile ", objection, ": ",
                to_text(*node));
  }
}

}  // namespace tpu::platform
