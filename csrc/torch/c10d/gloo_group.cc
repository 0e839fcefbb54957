#include "torch/c10d/gloo_group.h"

#include <unistd.h>

#include <climits>
#include <random>

#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/tensor/convert.h"

namespace tpu::distributed {
namespace {

using ir::Collective;
using ir::Numbers;

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Containers may share a host name and a process id, and a fork inherits the number.
std::string process_name() {
  static const auto number = std::random_device()();
  return str(getpid(), '-', number);
}

std::vector<std::string> tell_all(c10d::Store& store, const c10d::Backend& gloo, const char* topic,
                                  const std::string& text) {
  store.set(str(topic, gloo.getRank()), text);
  std::vector<std::string> all;
  all.reserve(gloo.getSize());
  for (int rank = 0; rank < gloo.getSize(); ++rank)
    all.push_back(store.get_to_str(str(topic, rank)));
  return all;
}

void require_own_chips(const std::vector<std::string>& chips) {
  for (auto chip = chips.begin(); chip != chips.end(); ++chip) {
    const auto first = std::ranges::find(chips, *chip);
    TPU_REQUIRE(chip->empty() || first == chip, "ranks ", first - chips.begin(), " and ",
                chip - chips.begin(), " may both have only ", *chip,
                ". Let TPU_VISIBLE_CHIPS name a chip for each rank");
  }
}

// Whatever modes the caller is in are not meant for our tensors, nor for Gloo's threads.
struct PlainTensors {
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set, c10::default_excluded_set};
  c10::InferenceMode inference{false};
};

at::Tensor as_tensor(std::span<const std::byte> bytes) {
  return at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, c10::kByte);
}

c10d::ReduceOp to_reduce_op(ir::Op combiner) {
  using enum c10d::ReduceOp::RedOpType;
  const std::map<ir::Op, c10d::ReduceOp::RedOpType> ops{
      {ir::Op::Add, SUM},  {ir::Op::Mul, PRODUCT}, {ir::Op::Max, MAX}, {ir::Op::Min, MIN},
      {ir::Op::And, BAND}, {ir::Op::Or, BOR},      {ir::Op::Xor, BXOR}};
  return ops.at(combiner);
}

}  // namespace

std::shared_ptr<GlooGroup> GlooGroup::join(const std::string& name, const Numbers& ranks,
                                           c10::intrusive_ptr<c10d::Store> store,
                                           Connections connections) {
  const c10::intrusive_ptr<c10d::Backend> gloo = connections.data;
  // In a dry run there is nobody to answer.
  const auto processes = runtime::Executor::current().is_dry
                             ? std::vector<std::string>()
                             : tell_all(*store, *gloo, "process", process_name());
  const bool is_local =
      processes.size() > 1 && std::ranges::count(processes, processes[0]) == std::ssize(processes);
  if (ranks.empty() && !is_local && processes.size() > 1) {
    runtime::Runtime::get().become_rank(
        platform::Placement::of(gloo->getRank(), tell_all(*store, *gloo, "host", host_name())),
        device::current_device());
    const std::optional<int> chip = platform::Platforms::only_chip();
    require_own_chips(
        tell_all(*store, *gloo, "chip", chip ? str("chip ", *chip, " of ", host_name()) : ""));
    if (platform::Platforms::ranks_start_together()) runtime::Runtime::get().backend();
  }
  const ir::Dims all = ir::all_axes(gloo->getSize());
  const auto id = static_cast<int64_t>(Hash().add(name).add_all(ranks).word() >> 1 | 1);
  auto group =
      std::make_shared<GlooGroup>(id, ranks.empty() ? Numbers(all.begin(), all.end()) : ranks,
                                  is_local, std::move(store), std::move(connections));
  if (!is_local) runtime::Runtime::get().groups.add(group, ranks.empty());
  return group;
}

GlooGroup::GlooGroup(int64_t id, Numbers ranks, bool is_local,
                     c10::intrusive_ptr<c10d::Store> store, Connections gloo)
    : Group(id, gloo.data->getRank(), std::move(ranks)),
      is_local_(is_local),
      store_(std::move(store)),
      gloo_(std::move(gloo)) {}

void GlooGroup::announce(int device) {
  runtime::Runtime& runtime = runtime::Runtime::get();
  const int64_t id = runtime.backend().client.device_id(runtime.pjrt_device(device));
  std::unique_lock lock(mutex_);
  const auto [known, added] = device_ids_.try_emplace(rank(), id);
  TPU_REQUIRE(known->second == id,
              "a rank must keep to one device, but got a tensor on tpu:", device, " after others");
  lock.unlock();
  if (added) store_->set(str("device", rank()), str(id));
}

int64_t GlooGroup::device_id(int rank) {
  // A fused program involves the world, though no collective has been called on it.
  if (!is_local_) announce(device::current_device());
  std::unique_lock lock(mutex_);
  if (device_ids_.contains(rank)) return device_ids_[rank];
  lock.unlock();
  const int64_t id = std::stoll(store_->get_to_str(str("device", rank)));
  lock.lock();
  for (const auto& [other, other_id] : device_ids_) {
    TPU_REQUIRE(other_id != id || other == rank, "ranks ", other, " and ", rank,
                " use the same device; each needs its own");
  }
  return device_ids_[rank] = id;
}

void GlooGroup::set_timeout(std::chrono::milliseconds timeout) {
  gloo_.data->setTimeout(timeout);
  gloo_.talk->setTimeout(timeout);
}

void GlooGroup::post(const Numbers& numbers) {
  const PlainTensors plain;
  at::Tensor own = as_tensor(std::as_bytes(std::span(numbers))).clone();
  at::Tensor all = own.new_empty({size() * own.numel()});
  gloo_.talk->_allgather_base(all, own);
}

std::vector<Numbers> GlooGroup::share(const Numbers& numbers) {
  Numbers all(numbers.size() * size());
  if (!numbers.empty()) {
    const PlainTensors plain;
    at::Tensor own = as_tensor(std::as_bytes(std::span(numbers)));
    at::Tensor gathered = as_tensor(std::as_bytes(std::span(all)));
    gloo_.talk->_allgather_base(gathered, own)->wait();
  }
  std::vector<Numbers> each;
  each.reserve(size());
  for (int64_t rank = 0; rank < size(); ++rank)
    each.emplace_back(all.begin() + rank * std::ssize(numbers),
                      all.begin() + (rank + 1) * std::ssize(numbers));
  return each;
}

void GlooGroup::carry(const Collective& collective, ir::DType dtype,
                      std::span<const std::byte> operand, std::span<std::byte> result) {
  if (operand.empty()) return;
  const PlainTensors plain;
  at::Tensor input = as_tensor(operand), output = as_tensor(result);
  if (collective.kind == Collective::Kind::AllGather) {
    gloo_.data->_allgather_base(output, input)->wait();
  } else if (collective.kind == Collective::Kind::AllToAll) {
    std::vector<int64_t> even;
    gloo_.data->alltoall_base(output, input, even, even)->wait();
  } else {
    const c10::ScalarType type = device::to_scalar_type(dtype);
    const bool gloo_knows = is(dtype, ir::kFloat) || width(dtype) == 1 || type == c10::kInt;
    const bool in_place = gloo_knows && collective.kind == Collective::Kind::AllReduce;
    std::vector<at::Tensor> total{
        in_place ? output.copy_(input).view(type)
                 : input.view(type).to(gloo_knows ? type : c10::kLong, false, /*copy=*/true)};
    gloo_.data->allreduce(total, {.reduceOp = to_reduce_op(collective.combiner)})->wait();
    if (in_place) return;
    output.view(type).copy_(collective.kind == Collective::Kind::AllReduce
                                ? total[0]
                                : total[0].view({size(), -1})[rank()]);
  }
}

}  // namespace tpu::distributed
