#include "runtime/executors/dry_run.h"

#include "collectives/group.h"
#include "diagnostics/metrics.h"
#include "ir/donation.h"
#include "ir/flops.h"
#include "pjrt/compile_options.h"
#include "runtime/backend.h"
#include "runtime/cut.h"
#include "runtime/invocation.h"
#include "runtime/slot.h"
#include "shapes/close.h"

namespace tpu::runtime {
namespace {

using ir::Node;
using ir::Value;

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
      value = given.stands_in
                  ? given.known
                  : make_data(given.allocation, node->dtype, node->shape, given.pending_checks);
      continue;
    }
    if (node->op == ir::Op::Collective || !DryRun::is_small(Value(node).bytes())) continue;
    ir::Values operands;
    for (const int32_t operand : trace.operands(at)) operands.push_back(known[operand]);
    if (!std::ranges::all_of(operands, &Value::operator bool)) continue;
    const ir::OriginScope origin(node->origin);
    value = ir::with_operands(*node, std::move(operands));
  }
  return known;
}

}  // namespace

std::atomic<DryRun*> DryRun::current_{nullptr};

void DryRun::begin(int64_t ranks) {
  // It is never freed, since other threads look at it without a lock.
  static auto& only = *new DryRun;
  // Real work that is pending would get stand-ins, and other threads may add some during a cut.
  for (bool pending = true; pending;) {
    for (int device = 0; device < device_count(); ++device) cut(device);
    const std::scoped_lock lock(launch_mutex());
    TPU_REQUIRE(current() == nullptr, "a run is already being planned; plans cannot be nested");
    ++only.number_;
    only.ranks_ = ranks;
    only.real_use_.clear();
    current_ = &only;
    pending = false;
    for (int device = 0; device < device_count(); ++device) {
      pending = pending || !PendingSlots(device).nodes().empty();
      only.real_use_.push_back(MemoryUse::of(device).snapshot());
    }
    if (pending) current_ = nullptr;
  }
}

void DryRun::end() {
  const std::scoped_lock lock(launch_mutex());
  if (DryRun* ended = current_.exchange(nullptr)) {
    for (int device = 0; device < std::ssize(ended->real_use_); ++device)
      MemoryUse::of(device).forget_since(ended->real_use_[device]);
    ended->log = {};
    ended->programs_.clear();
    ended->indices_.clear();
  }
}

Value DryRun::stand_in(int device, ir::DType dtype, const ir::Dims& shape, Value known) {
  Value value = make_data(std::make_shared<Allocation>(pjrt::Buffer(), device, dtype, shape), dtype,
                          shape, {});
  data_of(value.node()).stands_in = true;
  data_of(value.node()).known = std::move(known);
  return value;
}

void DryRun::note(int device, const Hash& key, const std::function<Program()>& describe) {
  if (!indices_.contains(key)) {
    programs_.push_back(describe());
    indices_[key] = std::ssize(programs_) - 1;
  }
  log.runs.push_back({indices_[key], MemoryUse::of(device).snapshot().bytes.current});
}

std::vector<Value> DryRun::launch(int device, const shapes::Trace& trace,
                                  const std::vector<const Node*>& inputs,
                                  const std::vector<bool>& donatable, const pjrt::Options& flags) {
  const Hash key = Hash(trace.structure())
                       .add_all(trace.numbers())
                       .add_all(donatable)
                       .add(pjrt::compile_options(flags));
  note(device, key, [&] {
    const auto replicas = [&](int64_t id) { return groups_like(Group::find(id)->ranks(), ranks_); };
    Program program{.graph = ir::with_replicas(shapes::close(trace, nullptr), replicas),
                    .flags = flags};
    program.donations = ir::pair_donations(program.graph, donatable);
    for (int64_t rank = 0; !trace.collectives().empty() && rank < ranks_; ++rank)
      program.ranks.push_back(rank);
    program.flops = ir::count_flops({.results = trace.outputs()});
    return program;
  });
  const std::vector<Value> known = known_values(trace, inputs);
  std::vector<Value> results;
  results.reserve(trace.outputs().size());
  for (const int32_t at : trace.output_positions()) {
    results.push_back(stand_in(device, trace[at].dtype, trace[at].shape, known[at]));
  }
  return results;
}

Value DryRun::launch(int device, const Recipe& recipe) {
  const ir::Graph graph = recipe.graph();
  note(device, recipe.key, [&] { return Program{.graph = graph, .ranks = recipe.ranks}; });
  return stand_in(device, graph.results[0].dtype(), graph.results[0].shape());
}

Value DryRun::evaluate(const Value& value) {
  Data& data = data_of(value.node());
  if (!data.known) {
    ++log.guesses;
  } else if (!is_ready(data.known)) {
    const shapes::Trace trace({data.known});
    const auto inputs = nodes_at(trace, trace.inputs());
    const std::vector<bool> donatable(inputs.size());
    Invocation real(data.allocation->device(), trace, inputs, donatable,
                    shapes::pack_scalars(trace));
    data.known = real.launch(donatable)[0];
  }
  return data.known;
}

}  // namespace tpu::runtime
