#include "programs/explain.h"

#include "support/text.h"

namespace tpu::programs {
namespace {

constexpr size_t kMostOutlines = 32;

// Inputs were made by an earlier program, so they are named after the first op that reads them.
const char* origin_of(const shapes::Trace& trace, int32_t position) {
  for (int32_t user = position; user < trace.size() && trace[position].op == ir::Op::Data; ++user) {
    if (std::ranges::count(trace.operands(user), position) > 0) return trace[user].origin;
  }
  return trace[position].origin;
}

std::string explain_numbers(const shapes::Trace& trace, const ir::Numbers& before) {
  for (int32_t at = 0; at < trace.size(); ++at) {
    const ir::Node* node = &trace[at];
    const auto first = before.begin() + trace.first_number(at);
    const auto middle = first + node->shape.size();
    if (const ir::Dims shape(first, middle); shape != node->shape) {
      return str("a size changed: ", origin_of(trace, at), " has ", node->shape, ", and had ",
                 shape);
    }
    if (!has_offsets(node->op)) continue;
    const ir::Dims& now = node->as<ir::attr::Offsets>().start;
    if (const ir::Dims start(middle, middle + now.size()); start != now) {
      return str("an offset changed: ", node->origin, " has a view at ", now, ", and had it at ",
                 start);
    }
  }
  return "the same sizes keep recurring, other large inputs may be overwritten, or the program "
         "left the cache";
}

}  // namespace

Explainer::Outline Explainer::outline(const shapes::Trace& trace) {
  Outline result{.structure = trace.structure(), .numbers = trace.numbers()};
  for (int32_t at = 0; at < trace.size(); ++at) {
    const ir::Node* node = &trace[at];
    Hash hash;
    trace.hash_structure(at, hash);
    result.steps.push_back({hash.word(), node->op, node->dtype,
                            static_cast<int32_t>(node->shape.size()), node->origin});
    for (const int32_t operand : trace.operands(at)) {
      Step& input = result.steps[operand];
      if (input.op == ir::Op::Data) input.origin = node->origin;
    }
  }
  return result;
}

std::string Explainer::describe(const Step& step) {
  return str(step.origin, " (", info(step.op).name, " of ", info(step.dtype).name, ", rank ",
             step.rank, ")");
}

void Explainer::remember(const shapes::Trace& trace) {
  Outline latest = outline(trace);
  const std::scoped_lock lock(mutex_);
  outlines_.push_front(std::move(latest));
  if (outlines_.size() > kMostOutlines) outlines_.pop_back();
}

void Explainer::clear() {
  const std::scoped_lock lock(mutex_);
  outlines_.clear();
}

std::string Explainer::explain(const shapes::Trace& trace) {
  const std::vector<Step> steps = outline(trace).steps;
  const std::scoped_lock lock(mutex_);
  const Outline* nearest = nullptr;
  int64_t shared = 0;
  for (const Outline& other : outlines_) {
    if (other.structure == trace.structure()) return explain_numbers(trace, other.numbers);
    const auto ends =
        std::ranges::mismatch(steps, other.steps, {}, &Step::structure, &Step::structure);
    if (ends.in1 - steps.begin() > shared) {
      shared = ends.in1 - steps.begin();
      nearest = &other;
    }
  }
  if (nearest == nullptr) {
    // What sums up the checks of a backward pass comes from no op.
    const auto last = std::find_if(steps.rbegin(), steps.rend() - 1,
                                   [](const Step& step) { return *step.origin != 0; });
    return str("a new program, which ends with ", last->origin);
  }

  const auto at = [&](const std::vector<Step>& list) {
    return shared < std::ssize(list) ? describe(list[shared]) : "nothing";
  };
  if (shared == std::ssize(steps) && shared == std::ssize(nearest->steps)) {
    return "the structure changed: the ops are the same, but other tensors are still referenced";
  }
  const std::string now = at(steps);
  const std::string before = at(nearest->steps);
  return str("the structure changed: after ", shared, " nodes comes ", now,
             now == before ? ", with other operands, axes or constants than before"
                           : str(", where the nearest program has ", before));
}

}  // namespace tpu::programs
