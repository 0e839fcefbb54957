#include "ir/build/checks.h"

#include "ir/build/math.h"
#include "ir/graph.h"

namespace tpu::ir {
namespace {

thread_local constinit CheckSink* innermost = nullptr;

// The nodes that lead from `old` to `updated` by changing parts of it, last first. Empty if there
// is no such way.
InlineVector<const Node*, 8> partial_updates(const Node* updated, const Node* old) {
  while (old->op == Op::Reshape) old = old->operands[0].node();
  InlineVector<const Node*, 8> way;
  for (const Node* node = updated; node != old; node = node->operands[0].node()) {
    if (node->op != Op::Reshape && node->op != Op::Update && node->op != Op::Scatter) return {};
    way.push_back(node);
  }
  return way;
}

}  // namespace

CheckSink::CheckSink() : previous_(std::exchange(innermost, this)) {}
CheckSink::~CheckSink() { innermost = previous_; }

CheckSink& CheckSink::current() {
  TPU_REQUIRE(innermost != nullptr, "a check can only be built while an op is being recorded");
  return *innermost;
}

void check(const Value& violated, attr::Check what) {
  require_kind(violated.dtype(), kBoolean);
  if (violated.numel() == 0) return;
  CheckSink::current().add(make(Op::Check, DType::Bool, {},
                                {amax(violated, all_axes(violated.rank()))}, std::move(what)));
}

Value unless(const Value& failed, const Value& updated, const Value& old) {
  if (updated.node() == old.node()) return updated;
  const auto way = partial_updates(updated.node(), old.node());
  if (way.empty()) return where(failed, reshape(old, updated.shape()), updated);
  Value x = way.back()->operands[0];
  for (const Node* node : way | std::views::reverse) {
    Values operands = node->operands;
    if (node->op == Op::Update) {
      const Value before = slice(x, node->as<attr::Offsets>().start, operands[1].shape());
      operands[1] = where(failed, before, operands[1]);
    } else if (node->op == Op::Scatter) {
      operands[2] = where(failed, -1, operands[2]);
    }
    operands[0] = std::move(x);
    x = with_operands(*node, std::move(operands));
  }
  return x;
}

}  // namespace tpu::ir
