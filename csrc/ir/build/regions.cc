// Loops and branches. Their functions build ordinary nodes, which may use anything that exists.
// Those are then copied into closed regions, and what they used becomes operands.
#include <unordered_set>

#include "ir/build/checks.h"
#include "ir/build/math.h"
#include "ir/graph.h"
#include "ir/results.h"

namespace tpu::ir {
namespace {

// The nodes that are to become one region.
class Draft {
 public:
  // `build` gives the results. With a `state`, what does not depend on it is moved out.
  Draft(const Values* state, const std::function<Values()>& build) {
    const uint64_t first = next_serial();
    CheckList made;
    results_ = build();
    checks_ = std::move(made.checks);
    for (const Value& check : checks_) flags_.push_back(check->operands[0]);
    Graph needed{.results = {results_.begin(), results_.end()}};
    needed.results.insert(needed.results.end(), flags_.begin(), flags_.end());
    if (state != nullptr) {
      for (const Value& parameter : *state) inside_.insert(parameter.node());
    }
    const auto is_older = [&](const Node* node) { return node->serial < first; };
    const auto is_inside = [&](const Value& x) { return inside_.contains(x.node()); };
    for (const Node* node : topological_order(needed, is_older)) {
      const bool is_given =
          node->op == Op::Data || node->op == Op::Scalar || node->op == Op::Parameter;
      // Before a loop of no turns, another loop must not run for ever.
      const bool can_move =
          !has_regions(node->op) && std::ranges::none_of(node->operands, is_inside);
      if (state != nullptr ? can_move : is_given) continue;
      TPU_REQUIRE(node->op != Op::Collective, "a loop or a branch cannot hold a collective");
      inside_.insert(node);
      nodes_.push_back(node);
    }
  }

  const Values& results() const { return results_; }
  // A region holds no Check. It gives the flag of each as a result, to be checked outside.
  const Values& checks() const { return checks_; }

  // Adds the values from outside that it uses to `operands`.
  void capture(Values& operands, std::unordered_set<const Node*>& known) const {
    const auto use = [&](const Value& x) {
      if (!inside_.contains(x.node()) && x->op != Op::Constant && known.insert(x.node()).second)
        operands.push_back(x);
    };
    for (const Node* node : nodes_) std::ranges::for_each(node->operands, use);
    std::ranges::for_each(results_, use);
    std::ranges::for_each(flags_, use);
  }

  // `arguments` are the values that its parameters replace. `finish` is given the parameters, the
  // results and the flags of the checks, and gives the results of the region.
  Region close(const Values& arguments,
               const std::function<Values(const Values&, Values, const Values&)>& finish) const {
    std::unordered_map<const Node*, Value> copies;
    Values parameters, results, flags;
    for (const Value& x : arguments) {
      parameters.push_back(make(Op::Parameter, x.dtype(), x.shape()));
      copies.emplace(x.node(), parameters.back());
    }
    // Passes look for constants, so each region has its own.
    const auto copy_of = [&](const Value& x) {
      Value& copy = copies[x.node()];
      const OriginScope origin(x->origin);
      return copy ? copy : copy = make(x->op, x.dtype(), x.shape(), {}, x->attributes);
    };
    for (const Node* node : nodes_) {
      if (node->operands.empty()) continue;
      const OriginScope origin(node->origin);
      Values operands;
      for (const Value& operand : node->operands) operands.push_back(copy_of(operand));
      copies[node] = with_operands(*node, operands);
    }
    for (const Value& x : results_) results.push_back(copy_of(x));
    for (const Value& x : flags_) flags.push_back(copy_of(x));
    results = finish(parameters, std::move(results), flags);
    return std::make_shared<Graph>(
        Graph{{parameters.begin(), parameters.end()}, {results.begin(), results.end()}});
  }

 private:
  Values results_, checks_, flags_;
  std::unordered_set<const Node*> inside_;
  std::vector<const Node*> nodes_;
};

Value no_flag() { return constant(0, DType::Bool); }

// `all` are some results, and then a flag for each of `checks`.
Values checked(const Values& all, const Values& checks) {
  Values results = all.slice(0, all.size() - std::ssize(checks));
  for (int64_t i = 0; i < std::ssize(checks); ++i) {
    const OriginScope origin(checks[i]->origin);
    check(all[results.size() + i], checks[i]->as<attr::Check>());
  }
  return results;
}

Value as_flag(const Value& condition) { return reshape(convert(condition, DType::Bool), {}); }

// A condition has no way to give the flags of its checks, so the body computes it instead.
Values carry_condition(Values state, const std::function<Value(const Values&)>& condition,
                       const std::function<Values(const Values&)>& body) {
  state.push_back(as_flag(condition(state)));
  state = while_loop(
      state, [](const Values& now) { return now.back(); },
      [&](const Values& now) {
        Values next = body(now.slice(0, now.size() - 1));
        next.push_back(as_flag(condition(next)));
        return next;
      });
  state.pop_back();
  return state;
}

}  // namespace

Values while_loop(const Values& initial, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body) {
  Values state;
  for (const Value& first : initial)
    state.push_back(make(Op::Parameter, first.dtype(), first.shape()));
  const Draft test(&state, [&] { return Values{as_flag(condition(state))}; });
  if (!test.checks().empty()) return carry_condition(initial, condition, body);
  const Draft turn(&state, [&] {
    Values next = body(state);
    TPU_REQUIRE(next.size() == initial.size(), "a loop over ", initial.size(), " values gave ",
                next.size());
    for (int64_t i = 0; i < next.size(); ++i) {
      TPU_REQUIRE(next[i].dtype() == initial[i].dtype(), "a loop turned ",
                  info(initial[i].dtype()).name, " into ", info(next[i].dtype()).name);
      next[i] = broadcast_to(next[i], initial[i].shape());
    }
    return next;
  });

  Values operands = initial, arguments = state, captured;
  for (int64_t i = 0; i < turn.checks().size(); ++i) {
    operands.push_back(no_flag());
    arguments.push_back(make(Op::Parameter, DType::Bool, {}));
  }
  std::unordered_set<const Node*> known;
  turn.capture(captured, known);
  test.capture(captured, known);
  operands.append(captured);
  arguments.append(captured);
  const auto add_flags = [&](const Values& parameters, Values next, const Values& flags) {
    for (const Value& flag : flags) next.push_back(parameters[next.size()] | flag);
    return next;
  };
  // After a failed check the state is wrong, and might never meet the condition.
  const auto stop_at_flags = [&](const Values& parameters, Values goes_on,
                                 const Values& /*flags*/) {
    for (int64_t i = 0; i < std::ssize(turn.checks()); ++i)
      goes_on[0] = goes_on[0] & ~parameters[initial.size() + i];
    return goes_on;
  };
  attr::Loop regions{test.close(arguments, stop_at_flags), turn.close(arguments, add_flags)};
  return checked(make_several(Op::Loop, std::move(operands), std::move(regions)), turn.checks());
}

Values branch(const Value& condition, const std::function<Values()>& if_true,
              const std::function<Values()>& if_false) {
  const Draft yes(nullptr, if_true), no(nullptr, if_false);
  const auto same_type = [](const Value& a, const Value& b) {
    return a.dtype() == b.dtype() && a.shape() == b.shape();
  };
  TPU_REQUIRE(std::ranges::equal(yes.results(), no.results(), same_type),
              "the two sides of a branch must give values of the same dtypes and sizes");
  if (yes.results().empty() && yes.checks().empty() && no.checks().empty()) return {};
  Values operands{as_flag(condition)};
  std::unordered_set<const Node*> known{operands[0].node()};
  yes.capture(operands, known);
  no.capture(operands, known);

  Values checks = yes.checks();
  checks.append(no.checks());
  const auto side = [&](const Draft& draft, size_t before, size_t after) {
    return draft.close(operands,
                       [&](const Values& /*parameters*/, Values results, const Values& flags) {
                         for (size_t i = 0; i < before; ++i) results.push_back(no_flag());
                         results.append(flags);
                         for (size_t i = 0; i < after; ++i) results.push_back(no_flag());
                         return results;
                       });
  };
  attr::Branch regions{side(yes, 0, no.checks().size()), side(no, yes.checks().size(), 0)};
  return checked(make_several(Op::Branch, operands, std::move(regions)), checks);
}

Values for_loop(const Value& turns, const Values& initial,
                const std::function<Values(const Value&, const Values&)>& body) {
  Values state = initial;
  // Adding 1 to a large float would change nothing.
  const Value limit = is(turns.dtype(), kFloat) ? convert(turns, DType::S32) : turns;
  state.push_back(constant(0, limit.dtype()));
  state = while_loop(
      state, [&](const Values& now) { return now.back() < limit; },
      [&](const Values& now) {
        Values next = body(convert(now.back(), turns.dtype()), now.slice(0, initial.size()));
        next.push_back(now.back() + 1);
        return next;
      });
  state.pop_back();
  return state;
}

Values for_loop(int64_t turns, const Values& initial,
                const std::function<Values(const Value&, const Values&)>& body) {
  return turns <= 0 ? initial : for_loop(integer_scalar(turns, DType::S32), initial, body);
}

}  // namespace tpu::ir
