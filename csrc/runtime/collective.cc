#include "runtime/collective.h"

#include <unordered_set>

#include "collectives/agreement.h"
#include "diagnostics/metrics.h"
#include "platform/tpu/compiler.h"
#include "runtime/backend.h"
#include "runtime/buffer.h"
#include "runtime/cut.h"
#include "runtime/executors/capture.h"
#include "runtime/executors/dry_run.h"
#include "runtime/slot.h"

namespace tpu::runtime {
namespace {

using ir::Collective;
using ir::Numbers;
using ir::Value;

std::atomic<int> open_regions{0};

Value computed(int device, Value x) {
  Capture::forbid_read();
  Slot slot(device);
  slot.set(std::move(x));
  cut(device);
  return slot.get();
}

// `ranks` and `devices` are those of the replicas.
Recipe recipe_of(Collective collective, ir::DType dtype, const ir::Dims& shape, Numbers ranks,
                 Numbers devices) {
  collective.size = std::ssize(ranks);
  for (int64_t i = 0; i < collective.size; ++i) collective.replicas.push_back(i);
  const Value parameter = ir::make(ir::Op::Parameter, dtype, shape);
  const ir::Graph graph{{parameter}, {exchange(collective, parameter)}};
  Hash key = Hash()
                 .add("collective")
                 .add(static_cast<uint64_t>(dtype))
                 .add_all(shape)
                 .add_all(ranks)
                 .add_all(devices);
  add_attributes(key, collective);
  return {.key = key,
          .graph = [graph]() -> const ir::Graph& { return graph; },
          .ranks = std::move(ranks),
          .devices = std::move(devices)};
}

void verify_once(const Recipe& recipe) {
  static auto& verified = *new std::unordered_set<Hash>;
  const std::scoped_lock lock(launch_mutex());
  const TpuCompiler* verifier = TpuCompiler::get();
  if (verifier == nullptr) return;
  const Hash key = Hash(recipe.key).add(verifier->chip());
  if (verified.contains(key)) return;
  verifier->verify(recipe.graph(), {}, recipe.ranks);
  verified.insert(key);
}

Value run_on_devices(int device, Group& group, const Collective& collective, const Value& x,
                     const std::vector<int>& members) {
  Numbers ranks, devices;
  for (const int member : members) {
    ranks.push_back(group.ranks().at(member));
    if (DryRun::current() == nullptr) devices.push_back(group.device_id(member));
  }
  const Recipe recipe = recipe_of(collective, x.dtype(), x.shape(), ranks, devices);
  std::unique_lock lock(launch_mutex());
  if (DryRun* dry_run = DryRun::current()) return dry_run->launch(device, recipe);
  const ProgramPtr program =
      ProgramCache::get().find_or_compile(recipe, str("a collective of ", x.shape()));
  if (data_of(x.node()).allocation->shape() != x.shape()) repad(x.node(), x.shape());
  const auto operand = data_of(x.node()).allocation;
  // The launch may wait for other ranks, which may be threads that need the lock.
  lock.unlock();
  deliver_reports();

  LaunchQueue::of(device).make_room();
  auto [buffers, done] = program->execute(device, std::array{operand->buffer().get()}, {},
                                          group.next_launch_id(devices));
  LaunchQueue::of(device).push(std::make_shared<Launch>(program, std::move(done), pjrt::Buffer(),
                                                        std::vector<const ir::Node*>()));
  const ir::Dims& shape = program->result_shapes[0];
  return make_data(std::make_shared<Allocation>(std::move(buffers[0]), device, x.dtype(), shape),
                   x.dtype(), shape, data_of(x.node()).pending_checks);
}

Value run_on_hosts(int device, Group& group, const Collective& collective, const Value& x) {
  const Recipe recipe = recipe_of(collective, x.dtype(), x.shape(), group.ranks(), {});
  verify_once(recipe);
  const Value type = recipe.graph().results[0];
  std::vector<std::byte> operand(x.bytes()), result(type.bytes());
  // An error in the operand is raised where the result is read, so that no rank is left waiting.
  download_unchecked(x, operand.data());
  require_same_collective(group, collective, x);
  group.carry(collective, x.dtype(), operand, result);
  Value value = upload(device, result.data(), x.dtype(), type.shape());
  data_of(value.node()).pending_checks = data_of(x.node()).pending_checks;
  return value;
}

}  // namespace

bool has_interconnect(const Group& group) {
  return group.is_local() || DryRun::current() != nullptr ||
         Backend::get().target().platform == target::Platform::Tpu;
}

void enter_fusion() { ++open_regions; }
void leave_fusion() { --open_regions; }

bool fusing() {
  if (open_regions == 0) return false;
  const target::Target& target = Backend::get().target();
  return target.platform == target::Platform::Tpu || target.cpu_kernels ||
         DryRun::current() != nullptr;
}

Value run_alone(int device, Group& group, const Collective& collective, Value x) {
  x = computed(device, std::move(x));
  ++metrics().collectives;
  if (!has_interconnect(group)) return run_on_hosts(device, group, collective, x);
  const ir::Dims all = ir::all_axes(group.size());
  return run_on_devices(device, group, collective, x, {all.begin(), all.end()});
}

Value record_collective(int device, const Group& group, Collective collective, const Value& x) {
  collective.group = group.id();
  collective.size = group.size();
  Value result = exchange(collective, x);
  // It runs even if this rank drops the result, which need not become an output for that.
  run_unused(device, ir::after(ir::constant(0, ir::DType::Bool), result));
  return result;
}

Value transfer(int device, Group& group, int source, int target, Value x) {
  x = computed(device, std::move(x));
  ++metrics().collectives;
  return run_on_devices(device, group, {Collective::Kind::Permute}, x, {source, target});
}

void verify_transfer(const Group& group, int source, int target, ir::DType dtype, int64_t count) {
  verify_once(recipe_of({Collective::Kind::Permute}, dtype, {count},
                        {group.ranks().at(source), group.ranks().at(target)}, {}));
}

}  // namespace tpu::runtime
