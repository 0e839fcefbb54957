#include "runtime/executors/dry_run.h"

#include "collectives/alone.h"
#include "ir/donation.h"
#include "ir/flops.h"
#include "pjrt/compile_options.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "runtime/transfer.h"
#include "shapes/close.h"

namespace tpu::runtime {
namespace {

using ir::Node;
using ir::Value;

bool is_small(int64_t bytes) { return bytes <= int64_t{16} << 20; }

// The other ranks' groups are taken to be this one's, shifted, as they are in a device mesh.
ir::Numbers groups_like(const ir::Numbers& group, int64_t ranks) {
  ir::Numbers replicas;
  for (int64_t shift = 0; shift < ranks; ++shift) {
    if (std::ranges::count(replicas, shift) > 0) continue;
    for (const int64_t rank : group) replicas.push_back(rank + shift);
  }
  return replicas;
}

// For each node, how to compute it from real data, if that is possible and cheap. Models decide
// what to do next from masks and positions, which must therefore be right.
std::vector<Value> known_values(const shapes::Trace& trace,
                                const std::vector<const Node*>& inputs) {
  std::vector<Value> known;
  auto input = inputs.begin();
  for (int32_t at = 0; at < trace.size(); ++at) {
    const Node* node = &trace[at];
    Value& value = known.emplace_back();
    if (node->op == ir::Op::Data) {
      const Data& given = data_of(*input++);
      value = given.source == Data::Source::StandIn
                  ? given.known()
                  : make_data(given.allocation(), node->dtype, node->shape);
      continue;
    }
    if (node->op == ir::Op::Collective || node->op == ir::Op::Check ||
        !is_small(Value(node).bytes()))
      continue;
    ir::Values operands;
    for (const int32_t operand : trace.operands(at)) operands.push_back(known[operand]);
    if (!std::ranges::all_of(operands, &Value::operator bool)) continue;
    const ir::OriginScope origin(node->origin);
    value = ir::with_operands(*node, std::move(operands));
  }
  return known;
}

}  // namespace

class DryRun::Noted final : public Prepared {
 public:
  Noted(DryRun& dry_run, const Request& request) : dry_run_(dry_run), request_(request) {}

  std::vector<Value> launch(const std::vector<bool>& donatable) override {
    const shapes::Trace& trace = request_.trace;
    const Hash key = Hash(trace.structure())
                         .add(trace.functions())
                         .add_all(trace.numbers())
                         .add_all(donatable)
                         .add(pjrt::compile_options(request_.flags));
    dry_run_.note(request_.device, key, [&](int64_t ranks) { return describe(donatable, ranks); });
    const std::vector<Value> known = known_values(trace, request_.inputs);
    std::vector<Value> results;
    results.reserve(trace.outputs().size());
    for (const int32_t at : trace.output_positions())
      results.push_back(stand_in(request_.device, trace[at].dtype, trace[at].shape, known[at]));
    return results;
  }

 private:
  Program describe(const std::vector<bool>& donatable, int64_t ranks) const {
    const shapes::Trace& trace = request_.trace;
    const auto replicas = [&](int64_t id) {
      return groups_like(dry_run_.runtime_.groups.find(id)->ranks(), ranks);
    };
    Program program{.graph = ir::with_replicas(shapes::close(trace, nullptr), replicas),
                    .flags = request_.flags};
    program.donations = ir::pair_donations(program.graph, donatable);
    for (int64_t rank = 0; !trace.collectives().empty() && rank < ranks; ++rank)
      program.ranks.push_back(rank);
    program.flops = ir::count_flops({.results = trace.outputs()});
    return program;
  }

  DryRun& dry_run_;
  const Request& request_;
};

void DryRun::begin(int64_t ranks) {
  runtime_.backend();
  State fresh{.ranks = ranks};
  for (int device = 0; device < runtime_.numbering.indices().count; ++device) {
    cut(device, kEverybody);
    fresh.real_use.push_back(runtime_.device(device).memory.snapshot());
  }
  const std::scoped_lock lock(mutex_);
  TPU_REQUIRE(number_ == 0, "a run is already being planned; plans cannot be nested");
  std::swap(state_, fresh);
  number_ = ++count_;
}

void DryRun::end() {
  State ended;
  {
    const std::scoped_lock lock(mutex_);
    std::swap(state_, ended);
    number_ = 0;
  }
  for (int device = 0; device < std::ssize(ended.real_use); ++device)
    runtime_.device(device).memory.forget_since(ended.real_use[device]);
}

DryRun::Log DryRun::take_log() {
  const std::scoped_lock lock(mutex_);
  TPU_REQUIRE(number_ != 0, "no run is being planned");
  return std::exchange(state_.log, {});
}

std::shared_ptr<const DryRun::Program> DryRun::program(int64_t index) {
  const std::scoped_lock lock(mutex_);
  TPU_REQUIRE(number_ != 0, "no run is being planned");
  return state_.programs.at(index);
}

Value DryRun::stand_in(Device& device, ir::DType dtype, const ir::Dims& shape, Value known) {
  Value value = make_data(std::make_shared<Allocation>(pjrt::Buffer(), device, dtype, shape), dtype,
                          shape, Data::Source::StandIn);
  data_of(value.node()).set_known(std::move(known));
  return value;
}

void DryRun::note(Device& device, const Hash& key,
                  const std::function<Program(int64_t)>& describe) {
  const int64_t resident_bytes = device.memory.snapshot().bytes.current;
  std::unique_lock lock(mutex_);
  if (!state_.indices.contains(key)) {
    const int64_t ranks = state_.ranks;
    lock.unlock();
    auto program = std::make_shared<Program>(describe(ranks));
    lock.lock();
    state_.indices[key] = std::ssize(state_.programs);
    state_.programs.push_back(std::move(program));
  }
  state_.log.runs.push_back({state_.indices[key], resident_bytes});
}

bool DryRun::admit_fallback(const std::string& op) {
  const std::scoped_lock lock(mutex_);
  state_.log.fallbacks.insert(op);
  return false;
}

Value DryRun::upload(Device& device, const void* source, ir::DType dtype, const ir::Dims& shape) {
  return is_small(ir::product(shape) * width(dtype)) ? Runner::upload(device, source, dtype, shape)
                                                     : stand_in(device, dtype, shape);
}

void DryRun::download(const Value& value, void* destination) {
  if (!is_stand_in(value)) return Runner::download(value, destination);
  if (const Value real = evaluate(value)) return runtime::download(real, destination);
  std::memset(destination, 0, value.bytes());
  const std::scoped_lock lock(mutex_);
  ++state_.log.guesses;
}

Value DryRun::evaluate(const Value& value) {
  Data& data = data_of(value.node());
  Value known = data.known();
  if (!known || is_ready(known)) return known;
  const shapes::Trace trace({known});
  const std::vector<const Node*> inputs = nodes_at(trace, trace.inputs());
  const std::vector<bool> none(inputs.size());
  const Request request{data.allocation()->device(), trace, inputs, none,
                        shapes::pack_scalars(trace)};
  known = Runner::prepare(request)->launch(none)[0];
  data.set_known(known);
  return known;
}

std::unique_ptr<Prepared> DryRun::prepare(const Request& request) {
  return std::make_unique<Noted>(*this, request);
}

Value DryRun::exchange(Device& device, collectives::Group& group, const std::vector<int>& members,
                       const ir::Collective& collective, const Value& x) {
  ir::Numbers ranks;
  for (const int member : members) ranks.push_back(group.ranks().at(member));
  const programs::Recipe recipe =
      collectives::recipe_of(collective, {x.dtype(), x.shape()}, ranks, {});
  const ir::Graph graph = recipe.graph();
  note(device, recipe.key,
       [&](int64_t /*all*/) { return Program{.graph = graph, .ranks = ranks}; });
  return stand_in(device, graph.results[0].dtype(), graph.results[0].shape());
}

}  // namespace tpu::runtime
