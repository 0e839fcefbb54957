#include "runtime/collective.h"

#include "collectives/alone.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "runtime/transfer.h"

namespace tpu::runtime {
namespace {

using collectives::Group;
using ir::Collective;
using ir::Value;

// It cuts even if `x` is ready, so that the collective follows all that was recorded before it.
Value computed(int device, Value x) {
  Executor::current().require_values();
  Slot slot(device);
  slot.set(std::move(x));
  cut(device);
  ++Runtime::get().diagnostics.metrics.collectives;
  return ready_value(slot);
}

// For what a TPU would run in place of the hosts' work.
void verify(const programs::Recipe& recipe) {
  if (auto& verifier = Runtime::get().platforms.verifier;
      verifier.is_on() && verifier.is_new(recipe.key)) {
    verifier.verify(recipe.graph(), {}, recipe.ranks);
    ++Runtime::get().diagnostics.metrics.programs_verified;
  }
}

Value run_on_hosts(Device& device, Group& group, const Collective& collective, const Value& x) {
  const programs::Recipe recipe =
      collectives::recipe_of(collective, {x.dtype(), x.shape()}, group.ranks(), {});
  verify(recipe);
  const Value type = recipe.graph().results[0];
  std::vector<std::byte> operand(x.bytes()), result(type.bytes());
  // An error in the operand is raised where the result is read, so that no rank is left waiting.
  copy_to_host(x, operand.data());
  collectives::Agreement::require_same(group, collective, x);
  Runtime::get().agreement.wait_for_hosts();
  group.carry(collective, x.dtype(), operand, result);
  return make_upload(device, result.data(), x.dtype(), type.shape());
}

}  // namespace

bool has_interconnect(const Group& group) {
  return group.is_local() || Executor::current().is_dry ||
         Runtime::get().backend().platform->capabilities().has_interconnect;
}

bool fusing() {
  Runtime& runtime = Runtime::get();
  return (runtime.fusion_regions > 0 || Executor::current().fuses_collectives) &&
         (runtime.backend().platform->capabilities().fuses_collectives ||
          Executor::current().is_dry);
}

bool may_capture_collectives() {
  return fusing() || (!Executor::current().is_dry &&
                      Runtime::get().backend().platform->capabilities().fuses_collectives);
}

std::optional<programs::Selection> agree(const shapes::Trace& trace,
                                         const std::vector<bool>& donatable,
                                         const pjrt::Options& flags, bool is_promised,
                                         bool is_replay) {
  Runtime& runtime = Runtime::get();
  return runtime.agreement.select(
      {trace, donatable, flags, is_promised,
       runtime.backend().platform->capabilities().has_interconnect,
       is_replay ? programs::PaddingMode::Off : runtime.selector().padding_mode()},
      runtime.cache());
}

Value run_alone(int index, Group& group, const Collective& collective, Value x) {
  x = computed(index, std::move(x));
  Device& device = Runtime::get().device(index);
  if (!has_interconnect(group)) return run_on_hosts(device, group, collective, x);
  if (!Executor::current().is_dry) collectives::Agreement::announce(group, collective, x);
  const ir::Dims all = ir::all_axes(group.size());
  return Executor::current().exchange(device, group, {all.begin(), all.end()}, collective, x);
}

Value record_collective(int device, const Group& group, Collective collective, const Value& x) {
  collective.group = group.id();
  collective.size = group.size();
  Value result = exchange(collective, x);
  // It runs even if this rank drops the result, which need not become an output for that.
  keep(device, ir::after(ir::constant(0, ir::DType::Bool), result));
  return result;
}

Value transfer(int device, Group& group, int source, int target, Value x) {
  x = computed(device, std::move(x));
  return Executor::current().exchange(Runtime::get().device(device), group, {source, target},
                                      {Collective::Kind::Permute}, x);
}

void verify_transfer(const Group& group, int source, int target, ir::DType dtype, int64_t count) {
  verify(collectives::recipe_of({Collective::Kind::Permute}, {dtype, {count}},
                                {group.ranks().at(source), group.ranks().at(target)}, {}));
}

}  // namespace tpu::runtime
