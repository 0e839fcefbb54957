#include "ir/build/math.h"
#include "support/error.h"

namespace tpu::ir {
namespace {

// Counts the loops whose bodies this thread is building.
class Depth {
 public:
  Depth() : value(open_++) {}
  Depth(const Depth&) = delete;
  Depth& operator=(const Depth&) = delete;
  ~Depth() { --open_; }

  const int64_t value;

 private:
  static inline thread_local int64_t open_ = 0;
};

}  // namespace

Values while_loop(const Values& initial, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body) {
  const Depth depth;
  TPU_REQUIRE(depth.value < 64, "loops cannot be nested more than 64 deep");
  Values carried;
  for (const Value& first : initial) {
    carried.push_back(make(Op::Carried, first.dtype(), first.shape(), {},
                           attr::Loop{depth.value, carried.size()}));
  }
  const Values next = body(carried);
  TPU_REQUIRE(next.size() == initial.size(), "a loop over ", initial.size(), " values gave ",
              next.size());
  Values operands = initial;
  operands.append(carried);
  for (int64_t i = 0; i < next.size(); ++i) {
    TPU_REQUIRE(next[i].dtype() == initial[i].dtype(), "a loop turned ",
                info(initial[i].dtype()).name, " into ", info(next[i].dtype()).name);
    operands.push_back(broadcast_to(next[i], initial[i].shape()));
  }
  operands.push_back(reshape(convert(condition(carried), DType::Bool), {}));

  const Value loop =
      make(Op::Loop, DType::Bool, {}, std::move(operands), attr::Loop{depth.value, 0});
  Values results;
  for (const Value& first : initial) {
    results.push_back(
        make(Op::Result, first.dtype(), first.shape(), {loop}, attr::Result{results.size()}));
  }
  return results;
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
