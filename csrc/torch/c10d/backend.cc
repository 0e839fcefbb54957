#include "torch/c10d/backend.h"

#include "ir/build/builder.h"
#include "runtime/collective.h"
#include "runtime/cut.h"
#include "runtime/runtime.h"
#include "torch/c10d/collectives.h"
#include "torch/c10d/gloo_group.h"
#include "torch/c10d/letter.h"
#include "torch/device/guard.h"
#include "torch/dispatch/recording.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/view.h"

namespace tpu::distributed {
namespace {

using at::Tensor;
using c10d::OpType;
using Lists = std::vector<Tensors>;
using Pending = c10::intrusive_ptr<c10d::Work>;
using Timeout = std::chrono::milliseconds;

// The device takes collectives in the order of its other work, so as with NCCL there is nothing to
// wait for. Only a message has a `rest`, which gives its sender.
class Work final : public c10d::Work {
 public:
  Work(int rank, OpType type, const char* title, Tensors outputs,
       std::function<int(Timeout)> rest = nullptr)
      : c10d::Work(rank, type, title), outputs_(std::move(outputs)), rest_(std::move(rest)) {
    if (!rest_) finish();
  }

  bool wait(Timeout timeout) override {
    if (rest_) {
      sender_ = std::exchange(rest_, nullptr)(timeout);
      finish();
    }
    return true;
  }
  int sourceRank() const override { return sender_; }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(outputs_);
    return future;
  }

 private:
  Tensors outputs_;
  std::function<int(Timeout)> rest_;
  int sender_ = -1;
};

template <class Item>
const Item& only(const std::vector<Item>& items) {
  TORCH_CHECK_VALUE(items.size() == 1,
                    "the backend tpu_dist expected one tensor or list from each rank, but got ",
                    items.size());
  return items[0];
}

Tensors list_or_none(const Lists& lists) { return lists.empty() ? Tensors() : only(lists); }

c10::DeviceIndex device_of(const char* name, const Tensors& outputs, const Tensors& inputs,
                           bool one_dtype) {
  TORCH_CHECK_VALUE(!outputs.empty() || !inputs.empty(), name, " expected a tensor");
  const Tensor& first = outputs.empty() ? inputs[0] : outputs[0];
  for (const Tensors* tensors : {&outputs, &inputs}) {
    for (const Tensor& x : *tensors) {
      TORCH_CHECK_VALUE(x.is_privateuseone() && x.device() == first.device(), name,
                        " expected all tensors on one tpu device, but got ", first.device(),
                        " and ", x.device());
      TORCH_CHECK_NOT_IMPLEMENTED(x.layout() == c10::kStrided, name, " takes no sparse tensors");
      TORCH_CHECK_TYPE(!one_dtype || x.scalar_type() == first.scalar_type(), name,
                       " expected tensors of one dtype, but got ", first.scalar_type(), " and ",
                       x.scalar_type());
    }
  }
  return first.device().index();
}

class Backend final : public c10d::Backend {
 public:
  explicit Backend(std::shared_ptr<GlooGroup> group)
      : c10d::Backend(group->rank(), static_cast<int>(group->size())), group_(std::move(group)) {
    init();
  }

  const std::string getBackendName() const override { return "tpu_dist"; }
  void setTimeout(Timeout timeout) override { group_->set_timeout(timeout); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return calls_; }
  void shutdown() override { runtime::Runtime::get().agreement.wait_for_hosts(); }

  Pending allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run("tpu_dist:all_reduce", OpType::ALLREDUCE, tensors, {}, [&](const Collectives& all) {
      for (const Tensor& tensor : tensors) all.all_reduce(tensor, options.reduceOp);
    });
  }
  Pending allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }
  Pending reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return run("tpu_dist:reduce", OpType::REDUCE, tensors, {}, [&](const Collectives& all) {
      all.reduce(only(tensors), options.reduceOp, options.rootRank);
    });
  }
  Pending broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run("tpu_dist:broadcast", OpType::BROADCAST, tensors, {},
               [&](const Collectives& all) { all.broadcast(only(tensors), options.rootRank); });
  }

  Pending allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    return run("tpu_dist:all_gather", OpType::ALLGATHER, only(outputs), inputs,
               [&](const Collectives& all) { all.all_gather(only(outputs), only(inputs)); });
  }
  Pending _allgather_base(Tensor& output, Tensor& input,
                          const c10d::AllgatherOptions& /*options*/) override {
    return run("tpu_dist:all_gather", OpType::_ALLGATHER_BASE, {output}, {input},
               [&](const Collectives& all) { all.all_gather(output, input); });
  }
  Pending allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& /*options*/) override {
    return run("tpu_dist:all_gather", OpType::COALESCED, outputs, inputs,
               [&](const Collectives& all) {
                 for (size_t i = 0; i < outputs.size(); ++i)
                   all.all_gather(outputs[i], inputs.at(i));
               });
  }
  Pending gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return run("tpu_dist:gather", OpType::GATHER, list_or_none(outputs), inputs,
               [&](const Collectives& all) {
                 all.gather(list_or_none(outputs), only(inputs), options.rootRank);
               });
  }

  Pending scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    return run("tpu_dist:scatter", OpType::SCATTER, outputs, list_or_none(inputs),
               [&](const Collectives& all) {
                 all.scatter(only(outputs), list_or_none(inputs), options.rootRank);
               });
  }
  Pending reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return run("tpu_dist:reduce_scatter", OpType::REDUCE_SCATTER, outputs, only(inputs),
               [&](const Collectives& all) {
                 all.reduce_scatter(only(outputs), only(inputs), options.reduceOp);
               });
  }
  Pending _reduce_scatter_base(Tensor& output, Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run(
        "tpu_dist:reduce_scatter", OpType::_REDUCE_SCATTER_BASE, {output}, {input},
        [&](const Collectives& all) { all.reduce_scatter(output, input, options.reduceOp); });
  }
  Pending reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return run("tpu_dist:reduce_scatter", OpType::COALESCED, outputs, inputs,
               [&](const Collectives& all) {
                 for (size_t i = 0; i < outputs.size(); ++i)
                   all.reduce_scatter(outputs[i], inputs.at(i), options.reduceOp);
               });
  }

  Pending alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& received,
                        std::vector<int64_t>& sent,
                        const c10d::AllToAllOptions& /*options*/) override {
    return run("tpu_dist:all_to_all", OpType::ALLTOALL_BASE, {output}, {input},
               [&](const Collectives& all) {
                 received.empty() && sent.empty() ? all.all_to_all(output, input)
                                                  : all.all_to_all(output, input, received, sent);
               });
  }
  Pending alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& /*options*/) override {
    return run("tpu_dist:all_to_all", OpType::ALLTOALL, outputs, inputs,
               [&](const Collectives& all) { all.all_to_all(outputs, inputs); });
  }

  Pending barrier(const c10d::BarrierOptions& options) override {
    if (runtime::Runtime::get().started())
      device::translate_errors([] { runtime::synchronize(device::current_device()); });
    group_->gloo().barrier({.timeout = options.timeout})->wait();
    return c10::make_intrusive<Work>(rank_, OpType::BARRIER, "tpu_dist:barrier", Tensors());
  }

  Pending send(Tensors& tensors, int target, int tag) override {
    return post({only(tensors), rank_, target, tag});
  }
  Pending recv(Tensors& tensors, int source, int tag) override {
    return post({only(tensors), source, rank_, tag});
  }
  Pending recvAnysource(Tensors& tensors, int tag) override {
    return post({only(tensors), kAnyone, rank_, tag});
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  Pending endCoalescing() override {
    std::vector<Message> messages =
        std::exchange(batch_, std::nullopt).value_or(std::vector<Message>());
    // A device does one transfer at a time. If all take theirs in one order, none waits in a
    // circle.
    std::ranges::stable_sort(messages, {}, [](const Message& each) {
      return std::tuple(each.source, each.target, each.tag);
    });
    const bool is_by_device =
        device::translate_errors([&] { return runtime::has_interconnect(*group_); });
    std::vector<Pending> works;
    works.reserve(messages.size());
    for (const Message& message : messages) works.push_back(post(message, is_by_device));
    for (size_t i = 0; is_by_device && i < messages.size(); ++i)
      messages[i].source == rank_ ? transfer(messages[i]) : void(works[i]->wait(kNoTimeout));
    return c10::make_intrusive<Work>(rank_, OpType::COALESCED, nullptr, Tensors(),
                                     [works](Timeout timeout) {
                                       for (const Pending& work : works) work->wait(timeout);
                                       return kAnyone;
                                     });
  }

 private:
  static constexpr int kAnyone = Message::kAnyone;

  Pending run(const char* name, OpType type, const Tensors& outputs, const Tensors& inputs,
              const std::function<void(const Collectives&)>& body) {
    const c10::DeviceIndex device =
        device_of(name, outputs, inputs, type != OpType::COALESCED && type != OpType::ALLREDUCE);
    const device::Operation operation(name, device, outputs.size() == 1 ? outputs.data() : nullptr);
    ++calls_;
    device::translate_errors(
        [&] {
          if (runtime::has_interconnect(*group_)) group_->announce(device);
          body(Collectives(*group_, device));
        },
        name);
    device::finish_op(device, std::numeric_limits<uint32_t>::max() - static_cast<uint32_t>(type));
    return c10::make_intrusive<Work>(rank_, type, name, outputs);
  }

  // What is sent `by_device` needs a `transfer` too. See letter.h.
  Pending post(const Message& message, bool by_device = false) {
    const auto& [tensor, source, target, tag] = message;
    TORCH_CHECK_VALUE(
        source != target && source >= kAnyone && target >= 0 && std::max(source, target) < size_,
        "cannot send from rank ", source, " to rank ", target, " among ", size_);
    const bool sends = source == rank_;
    const OpType type = sends ? OpType::SEND : OpType::RECV;
    if (batch_) {
      batch_->push_back(message);
      return c10::make_intrusive<Work>(rank_, type, nullptr, Tensors{tensor});
    }
    if (runtime::Executor::current().is_dry) {
      if (!by_device || !sends) transfer(message);
      return c10::make_intrusive<Work>(rank_, type, nullptr, Tensors{tensor});
    }
    if (source != kAnyone && tensor.numel() > 0) {
      device::translate_errors([&] {
        runtime::verify_transfer(*group_, source, target, device::to_dtype(tensor.scalar_type()),
                                 tensor.numel());
      });
    }
    const Letter letter = sends ? Letter::send(group_->gloo(), message, by_device)
                                : Letter::expect(group_->gloo(), message);
    const auto rest = [=, self = c10::intrusive_ptr<Backend>::reclaim_copy(this)](Timeout timeout) {
      letter.wait(timeout);
      if (sends) return kAnyone;
      if (!letter.copy_to(tensor)) self->transfer({tensor, letter.sender(), target, tag});
      return letter.sender();
    };
    return c10::make_intrusive<Work>(rank_, type, sends ? "tpu_dist:send" : "tpu_dist:recv",
                                     Tensors{tensor}, rest);
  }

  void transfer(const Message& message) {
    const auto& [tensor, source, target, tag] = message;
    const bool sends = source == rank_;
    run(sends ? "tpu_dist:send" : "tpu_dist:recv", sends ? OpType::SEND : OpType::RECV, {tensor},
        {}, [&](const Collectives& /*all*/) {
          if (tensor.numel() == 0) return;
          const ir::Dims flat{tensor.numel()};
          ir::Value x = sends ? ir::reshape(device::read(tensor), flat)
                              : ir::zeros(flat, device::to_dtype(tensor.scalar_type()));
          x = runtime::transfer(tensor.device().index(), *group_, source, target, std::move(x));
          if (!sends) device::write(tensor, ir::reshape(x, device::to_dims(tensor.sizes())));
        });
  }

  std::shared_ptr<GlooGroup> group_;
  std::atomic<uint64_t> calls_{0};
  std::optional<std::vector<Message>> batch_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> create_backend(const std::string& name,
                                                 const std::vector<int64_t>& ranks,
                                                 c10::intrusive_ptr<c10d::Store> store,
                                                 c10::intrusive_ptr<c10d::Backend> data,
                                                 c10::intrusive_ptr<c10d::Backend> talk) {
  return c10::make_intrusive<Backend>(
      GlooGroup::join(name, ranks, std::move(store), {std::move(data), std::move(talk)}));
}

}  // namespace tpu::distributed
