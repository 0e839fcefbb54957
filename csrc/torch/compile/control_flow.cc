#include "torch/compile/control_flow.h"

#include <ATen/ops/empty_like.h>

#include "ir/build/math.h"
#include "runtime/executors/executor.h"
#include "torch/dispatch/call.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

using namespace ir;
using at::Tensor;

// The thread's executor while a body is recorded. As in a capture, nothing is pending and nothing
// can be read; but keys belong to the executor around it.
class RegionRecorder final : public runtime::Executor {
 public:
  // `turn` counts the turns of a loop. A trial only finds the sizes of results, and draws no keys.
  RegionRecorder(Value turn, bool is_trial, Values& checks)
      : Executor(false, current().is_dry),
        turn_(std::move(turn)),
        is_trial_(is_trial),
        checks_(checks),
        outer_(current()),
        previous_(install(this)) {}
  ~RegionRecorder() override { install(previous_); }

  void keep(runtime::Device& /*device*/, Value value) override {
    TPU_REQUIRE(value->op == Op::Check, "a loop or a branch cannot hold a collective");
    checks_.push_back(std::move(value));
  }

  Values random_key(std::function<uint64_t()> next) override {
    Values key = is_trial_ ? key_words(0) : outer_.random_key(std::move(next));
    if (!turn_) return key;
    const auto word = [&](int64_t index) {
      return threefry(key[0], key[1], convert(turn_, DType::U32),
                      integer_constant(index, DType::U32));
    };
    return {word(0), word(1)};
  }

  Value upload(runtime::Device& device, const void* source, DType dtype,
               const Dims& shape) override {
    return outer_.upload(device, source, dtype, shape);
  }

  void require_values() const override { refuse(); }
  bool admit_fallback(const std::string& /*op*/) override { refuse(); }
  void download(const Value& /*value*/, void* /*destination*/) override { refuse(); }
  std::unique_ptr<runtime::Prepared> prepare(const runtime::Request& /*request*/) override {
    refuse();
  }
  Value exchange(runtime::Device& /*device*/, collectives::Group& /*group*/,
                 const std::vector<int>& /*members*/, const Collective& /*collective*/,
                 const Value& /*x*/) override {
    refuse();
  }

 private:
  [[noreturn]] static void refuse() {
    fail("a tensor's values are needed on the host, which a loop or a branch cannot give");
  }

  Value turn_;
  bool is_trial_;
  Values& checks_;
  Executor& outer_;
  Executor* previous_;
};

Values values_of(const Operands& operands) {
  Values values;
  for (const c10::IValue& x : operands) {
    if (x.isTensor()) values.push_back(read(x.toTensor()));
  }
  return values;
}

// `examples`, with new tensors in the same memory formats that hold the first of `values`.
Operands like(Operands examples, const Values& values) {
  int64_t next = 0;
  for (c10::IValue& x : examples) {
    if (!x.isTensor()) continue;
    x = at::empty_like(x.toTensor());
    write(x.toTensor(), values[next++]);
  }
  return examples;
}

Operands joined(Operands first, const Operands& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Values joined(Values first, const Values& second) {
  first.append(second);
  return first;
}

std::vector<Value> contents_of(const Operands& operands) {
  std::vector<Value> contents;
  for (const c10::IValue& x : operands) {
    if (x.isTensor()) contents.push_back(slot_of(x.toTensor().storage()).get());
  }
  return contents;
}

// Calls the bodies of one op.
class Bodies {
 public:
  Bodies(const char* op, c10::DeviceIndex device, Operands inputs)
      : op_(op), operation_(op, device), inputs_(std::move(inputs)) {}

  // `values` stand for the tensors among the inputs.
  Operands call(const Body& body, const Values& values, const Value& turn) const {
    Values checks;
    Operands results = on_stand_ins(body, values, RegionRecorder(turn, false, checks));
    for (const Value& check : checks) CheckSink::current().add(check);
    return results;
  }

  Operands try_out(const Body& body, const Values& values) const {
    Values ignored;
    return on_stand_ins(body, values, RegionRecorder({}, true, ignored));
  }

 private:
  Operands on_stand_ins(const Body& body, const Values& values,
                        const RegionRecorder& /*recorder*/) const {
    const Operands stand_ins = like(inputs_, values);
    const std::vector<Value> before = contents_of(stand_ins);
    Operands results = body(stand_ins);
    TORCH_CHECK(std::ranges::equal(before, contents_of(stand_ins), {}, &Value::node, &Value::node),
                op_, ": expected a body that leaves its inputs alone, but it wrote to one");
    for (const c10::IValue& x : results) {
      TORCH_CHECK(x.isNone() || (x.isTensor() && x.toTensor().is_privateuseone()), op_,
                  ": expected a body that gives tensors on the device, but got ", x.tagKind());
    }
    return results;
  }

  const char* op_;
  Operation operation_;
  Operands inputs_;
};

// Where the row of this turn begins.
Values row_start(const Value& turn, int64_t rank) {
  Values start{turn};
  while (start.size() < rank) start.push_back(constant(0, turn.dtype()));
  return start;
}

Value row_of(const Value& x, const Value& turn) {
  Dims shape = x.shape();
  shape[0] = 1;
  return reshape(dynamic_slice(x, row_start(turn, x.rank()), shape), remove_axes(shape, {0}));
}

}  // namespace

Operands record_branch(const Tensor& condition, const Body& if_true, const Body& if_false,
                       const Operands& inputs) {
  Bodies bodies("cond", condition.device().index(), inputs);
  const Values values = values_of(inputs);
  Operands examples;
  const auto side = [&](const Body& body) {
    examples = bodies.call(body, values, {});
    return values_of(examples);
  };
  const Values results =
      branch(read(condition), [&] { return side(if_true); }, [&] { return side(if_false); });
  return like(std::move(examples), results);
}

Operands record_while_loop(const Body& condition, const Body& body, const Operands& initial,
                           const Operands& others) {
  const Operands inputs = joined(initial, others);
  Bodies bodies("while_loop", common_device(inputs, "while_loop").index(), inputs);
  const Values first = values_of(initial), fixed = values_of(others);
  const auto arguments = [&](const Values& state) {
    return joined(state.slice(0, first.size()), fixed);
  };
  // The state ends with the count of the turns.
  const Values last = while_loop(
      joined(first, {constant(0, DType::U32)}),
      [&](const Values& state) {
        return read(bodies.call(condition, arguments(state), state.back()).at(0).toTensor());
      },
      [&](const Values& state) {
        const Values next = values_of(bodies.call(body, arguments(state), state.back()));
        return joined(next, {state.back() + 1});
      });
  return like(initial, last);
}

Operands record_scan(const Body& body, const Operands& initial, const Operands& rows,
                     const Operands& others) {
  const c10::DeviceIndex device = common_device(rows, "scan").index();
  const int64_t turns = rows.at(0).toTensor().size(0);
  Operands first_rows;
  for (const c10::IValue& x : rows) {
    TORCH_CHECK(x.toTensor().size(0) == turns, "scan: expected ", turns,
                " rows in every tensor, but got ", x.toTensor().size(0));
    first_rows.emplace_back(x.toTensor().select(0, 0));
  }
  Bodies bodies("scan", device, joined(joined(initial, first_rows), others));
  const Values first = values_of(initial), tables = values_of(rows), fixed = values_of(others);
  const auto arguments = [&](const Values& state, const Value& turn) {
    Values values = state.slice(0, first.size());
    for (const Value& table : tables) values.push_back(row_of(table, turn));
    return joined(values, fixed);
  };

  // The state is what is carried and the stacks. A trial tells the sizes of the stacks.
  Operands results = bodies.try_out(body, arguments(first, constant(0, DType::S32)));
  Values state = first;
  for (const Value& row : values_of({results.begin() + std::ssize(initial), results.end()})) {
    Dims shape = unsqueeze(row, 0).shape();
    shape[0] = turns;
    state.push_back(zeros(shape, row.dtype()));
  }
  state = for_loop(turns, state, [&](const Value& turn, const Values& now) {
    Values next = values_of(bodies.call(body, arguments(now, turn), turn));
    for (int64_t i = first.size(); i < next.size(); ++i)
      next[i] = dynamic_update(now[i], unsqueeze(next[i], 0), row_start(turn, now[i].rank()));
    return next;
  });

  Operands outputs = like(initial, state);
  int64_t stack = first.size();
  for (size_t i = initial.size(); i < results.size(); ++i)
    outputs.push_back(results[i].isNone() ? c10::IValue() : to_tensor(state[stack++], device));
  return outputs;
}

}  // namespace tpu::device
