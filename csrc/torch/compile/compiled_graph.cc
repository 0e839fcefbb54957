#include "torch/compile/compiled_graph.h"

#include <ATen/Context.h>
#include <c10/util/flat_hash_map.h>

#include <bit>

#include "ir/build/builder.h"
#include "runtime/cut.h"
#include "runtime/fragment.h"
#include "runtime/function.h"
#include "runtime/runtime.h"
#include "torch/dispatch/call.h"
#include "torch/dispatch/recording.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/layout.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/tape.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

using at::Tensor;
using ir::Value;

// With sizes that change, there is one for each size.
constexpr size_t kMostSpecialisations = 64;

// To record this many nodes anew takes about as long as a launch and the cut before it.
constexpr int32_t kLargestJoining = 512;

// Numbers the distinct storages of some tensors.
class Storages {
 public:
  size_t number(const c10::Storage& storage) {
    const auto [entry, added] = numbers_.emplace(storage.unsafeGetStorageImpl(), all.size());
    if (added) all.push_back(storage);
    return entry->second;
  }

  std::vector<c10::Storage> all;

 private:
  ska::flat_hash_map<const c10::StorageImpl*, size_t> numbers_;
};

bool is_part_of_storage(const Tensor& x) {
  return x.numel() > 0 && extent(x) * x.element_size() < static_cast<int64_t>(x.storage().nbytes());
}

// All that a capture can depend on.
Hash signature(const Operands& inputs, Storages& storages) {
  Hash hash;
  hash.add(static_cast<uint64_t>(matmul_precision()))
      .add(static_cast<uint64_t>(convolution_precision()));
  for (const c10::IValue& input : inputs) {
    if (input.isTensor()) {
      const Tensor& x = input.toTensor();
      hash.add(static_cast<uint64_t>(x.scalar_type()))
          .add_all(x.sizes())
          .add_all(x.strides())
          .add(x.storage_offset());
      hash.add(storages.number(x.storage()))
          .add(2 * x.device().index() + (x.is_conj() ? 1 : 0))
          .add(x.is_neg() ? 1 : 0);
    } else if (!input.isNone()) {
      hash.add(input.isDouble() ? std::bit_cast<uint64_t>(input.toDouble())
                                : input.toScalar().toLong());
    }
  }
  for (const c10::Storage& storage : storages.all) {
    hash.add(storage.nbytes());
    if (const Value stored = slot_of(storage).get())
      hash.add(static_cast<uint64_t>(stored.dtype())).add_all(stored.shape());
  }
  return hash;
}

}  // namespace

struct CompiledGraph::Specialisation {
  struct Output {
    c10::IValue number;
    std::optional<Layout> layout;
    size_t storage;
  };

  c10::DeviceIndex device;
  // A small graph has a fragment, and any other a function.
  std::optional<runtime::Fragment> fragment;
  std::optional<runtime::Function> function;
  // Storages are numbered: those of the inputs, and then these new ones.
  std::vector<size_t> new_bytes, written;
  // For each of those that are written, an input over it if there is one.
  std::vector<size_t> written_inputs;
  std::vector<Output> outputs;
  // The inputs that were donated to a kernel, and what reading them then throws.
  std::vector<std::pair<size_t, std::exception_ptr>> donated;

  Specialisation(const Operands& inputs, Storages& given, const Body& body,
                 const pjrt::Options& flags) {
    runtime::Capture capture;
    capture.fuses_collectives = true;
    Storages storages;
    std::vector<Value> placeholders;
    for (const c10::Storage& storage : given.all) {
      const Value stored = slot_of(storage).get();
      placeholders.push_back(stored ? runtime::Function::placeholder(stored.dtype(), stored.shape())
                                    : Value());
      storages.number(new_storage(storage.nbytes(), storage.device().index()));
      slot_of(storages.all.back()).set(placeholders.back());
    }
    Operands stand_ins = inputs;
    for (c10::IValue& input : stand_ins) {
      if (input.isTensor())
        input =
            Layout(input.toTensor()).over(storages.all[given.number(input.toTensor().storage())]);
    }

    const Operands returned = body(stand_ins);
    stand_ins.insert(stand_ins.end(), returned.begin(), returned.end());
    device = common_device(stand_ins, "torch.compile").index();
    for (const c10::IValue& output : returned) {
      const bool is_tensor = output.isTensor() && output.toTensor().defined();
      outputs.push_back(
          is_tensor
              ? Output{{}, Layout(output.toTensor()), storages.number(output.toTensor().storage())}
              : Output{output});
    }

    std::vector<runtime::Function::Result> results;
    std::vector<bool> overwritten;
    for (size_t i = 0; i < storages.all.size(); ++i) {
      const std::exception_ptr failure = slot_of(storages.all[i]).failure();
      const Value value = failure ? Value() : slot_of(storages.all[i]).get();
      const bool is_new = i >= placeholders.size();
      overwritten.push_back(failure ||
                            (value && (is_new || value.node() != placeholders[i].node())));
      if (is_new) new_bytes.push_back(storages.all[i].nbytes());
      if (failure) donated.emplace_back(i, failure);
      if (failure || !overwritten.back()) continue;
      written.push_back(i);
      const bool is_update = !is_new && placeholders[i];
      results.push_back({value, is_update
                                    ? reinterpret(placeholders[i], value.dtype(), value.numel())
                                    : Value()});
      const auto is_over = [&](const c10::IValue& x) {
        return x.isTensor() && x.toTensor().storage().is_alias_of(storages.all[i]);
      };
      written_inputs.push_back(std::ranges::find_if(stand_ins, is_over) - stand_ins.begin());
    }
    const auto is_check = [](const Value& kept) { return kept->op == ir::Op::Check; };
    if (small_graphs_join && flags.empty() && donated.empty() &&
        std::ranges::all_of(capture.kept, is_check)) {
      std::vector<Value> values;
      values.reserve(results.size());
      for (const runtime::Function::Result& result : results) values.push_back(result.value);
      if (fragment.emplace(placeholders, values, capture).size() <= kLargestJoining) return;
      fragment.reset();
    }
    function.emplace(device, std::move(placeholders), overwritten, std::move(results), capture,
                     flags);
  }

  void join(const Operands& inputs, const std::vector<c10::Storage>& storages, size_t given) const {
    const Operation operation("torch.compile", device);
    std::vector<Value> arguments;
    arguments.reserve(given);
    for (size_t i = 0; i < given; ++i) arguments.push_back(Operation::read(slot_of(storages[i])));
    auto [results, checks] = fragment->record(arguments, fragment->numbers());
    for (Value& check : checks) ir::CheckSink::current().add(std::move(check));
    for (size_t i = 0; i < results.size(); ++i) {
      if (written[i] < given) {
        Operation::write(inputs[written_inputs[i]].toTensor(), std::move(results[i]),
                         /*is_whole=*/true);
      } else {
        Operation::fill(slot_of(storages[written[i]]), std::move(results[i]));
      }
    }
  }

  bool launch(const Operands& inputs, const std::vector<c10::Storage>& storages,
              size_t given) const {
    // Left pending, the eager ops before the call would keep its inputs from being donated.
    runtime::cut(device);
    const auto [is_declined, agreed] = function->offer();
    if (is_declined) return false;
    Operation operation("torch.compile", device);
    std::vector<runtime::Slot*> arguments, results;
    for (size_t i = 0; i < given; ++i) arguments.push_back(&slot_of(storages[i]));
    for (const size_t i : written) results.push_back(&slot_of(storages[i]));
    for (const runtime::Slot* argument : arguments) operation.depend_on(argument->doubt());
    operation.depend_on(
        function->call(arguments, results, operation.doubt(), agreed ? &*agreed : nullptr));
    for (size_t i = 0; i < results.size(); ++i)
      operation.mark(*results[i],
                     function->can_drop(i) ? &inputs[written_inputs[i]].toTensor() : nullptr);
    for (const auto& [i, failure] : donated) slot_of(storages[i]).spoil(failure);
    if (runtime::Runtime::get().eager_mode() == EagerMode::DeferNeverAndLaunchBlocking)
      runtime::synchronize(device);
    return true;
  }

  std::optional<Operands> call(const Operands& inputs, std::vector<c10::Storage> storages) const {
    const size_t given = storages.size();
    for (const size_t bytes : new_bytes) storages.push_back(new_storage(bytes, device));
    if (fragment) {
      join(inputs, storages, given);
      finish_fragment(device, fragment->size());
    } else if (!launch(inputs, storages, given)) {
      return std::nullopt;
    }
    Operands returned;
    for (const Output& output : outputs)
      returned.push_back(output.layout ? output.layout->over(storages[output.storage])
                                       : output.number);
    return returned;
  }
};

CompiledGraph::CompiledGraph(std::vector<bool> movable, pjrt::Options flags)
    : movable_(std::move(movable)),
      flags_(std::move(flags)),
      specialisations_(kMostSpecialisations) {}

std::optional<Operands> CompiledGraph::call(Operands inputs, const Body& body) {
  if (Tape::current() != nullptr) return body(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].isTensor() && movable_.at(i) && is_part_of_storage(inputs[i].toTensor()))
      inputs[i] = inputs[i].toTensor().clone();
  }

  Storages storages;
  const Hash key = signature(inputs, storages);
  std::shared_ptr<const Specialisation> chosen, evicted;
  std::unique_lock lock(mutex_);
  if (const auto* known = specialisations_.find(key)) chosen = *known;
  lock.unlock();
  if (!chosen) {
    chosen = std::make_shared<Specialisation>(inputs, storages, body, flags_);
    lock.lock();
    if (specialisations_.find(key) == nullptr) specialisations_.find_or_add(key, evicted) = chosen;
    lock.unlock();
  }
  return chosen->call(inputs, std::move(storages.all));
}

}  // namespace tpu::device
