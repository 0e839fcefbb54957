#include "torch/graphs/step.h"

#include "ir/build/builder.h"
#include "torch/device/guard.h"
#include "torch/dispatch/recording.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/view.h"

namespace tpu::device {
namespace {

using ir::Value;

// Beyond the numbers of all other ops. A cut follows each step, so it counts as one.
constexpr uint32_t kStepOp = 1 << 22;

void append_numbers(const at::Tensor& x, ir::Numbers& numbers) {
  numbers.insert(numbers.end(), {static_cast<int64_t>(x.storage().nbytes()), x.storage_offset()});
  numbers.insert(numbers.end(), x.sizes().begin(), x.sizes().end());
  numbers.insert(numbers.end(), x.strides().begin(), x.strides().end());
}

}  // namespace

Step::Step(Tape::Contents contents, Storages& storages)
    : device_(contents.entries.empty() ? current_device()
                                       : contents.entries[0].storage.device().index()) {
  std::vector<Value> placeholders, results;
  for (const auto& [storage, placeholder, value, is_new] : contents.entries) {
    if (value) {
      written_.push_back(storages.size());
      results.push_back(value);
    }
    if (!is_new) placeholders.push_back(placeholder);
    storages.push_back(storage);
  }
  old_count_ = placeholders.size();
  fragment_.emplace(placeholders, results, *contents.capture);
  contents.capture.reset();
}

bool Step::is_all_ones(const at::Tensor& tensor) {
  if (!tensor.is_privateuseone() || !has_slot(tensor.storage())) return false;
  const Value value = slot_of(tensor.storage()).get();
  const ir::Node* node = value.node();
  while (node != nullptr && (node->op == ir::Op::Broadcast || node->op == ir::Op::Convert))
    node = node->operands[0].node();
  const auto* literal =
      node != nullptr ? std::get_if<ir::attr::Literal>(&node->attributes) : nullptr;
  return literal != nullptr &&
         literal->bits == ir::constant(1, node->dtype)->as<ir::attr::Literal>().bits;
}

void Step::abandon() {
  Storages storages;
  const Step step(Tape::end(), storages);
  step.record(storages, step.fragment_->numbers(), /*writes_old=*/false);
}

Step::Step(const Tensors& inputs, const Tensors& outputs, const ir::Numbers& state,
           Storages storages)
    : Step(Tape::end(), storages) {
  TPU_REQUIRE(record(storages, fragment_->numbers(), /*writes_old=*/true),
              "another thread changed a tensor while a step was being captured");
  structure_ = fragment_->structure().add_all(written_).add(inputs.size());
  numbers_ = fragment_->numbers();
  input_count_ = inputs.size();
  const size_t made_end = storages.size();

  ska::flat_hash_map<const c10::StorageImpl*, size_t> indices;
  for (size_t i = 0; i < storages.size(); ++i) indices[storages[i].unsafeGetStorageImpl()] = i;
  std::vector<bool> is_input(storages.size()), is_named(storages.size());
  for (const Tensors* tensors : {&inputs, &outputs}) {
    for (const at::Tensor& x : *tensors) {
      const auto [entry, is_new] =
          indices.emplace(x.storage().unsafeGetStorageImpl(), storages.size());
      if (is_new) storages.push_back(x.storage());
      is_input.resize(storages.size());
      is_named.resize(storages.size());
      is_named[entry->second] = true;
      if (tensors == &inputs) is_input[entry->second] = true;
      tensors_.push_back({entry->second, Layout(x)});
      structure_.add(entry->second)
          .add(static_cast<uint64_t>(x.scalar_type()))
          .add(x.dim())
          .add(2 * x.is_conj() + x.is_neg());
      append_numbers(x, numbers_);
    }
  }
  numbers_.insert(numbers_.end(), state.begin(), state.end());
  fixed_.resize(storages.size());
  for (size_t i = 0; i < storages.size(); ++i) {
    const bool is_made = i >= old_count_ && i < made_end;
    if (is_made && !is_named[i])
      obstacle_ = "it keeps a tensor that is neither returned nor in the cache";
    if (storages[i].device().index() != device_) obstacle_ = "it runs on several devices";
    if (is_made || is_input[i]) continue;
    fixed_[i] = storages[i].getWeakStorageImpl();
    structure_.add(reinterpret_cast<uintptr_t>(storages[i].unsafeGetStorageImpl()));
  }
  if (fragment_->draws_random_numbers()) obstacle_ = "it draws random numbers";
}

bool Step::learn(const Step& before) {
  if (structure_ != before.structure_ || numbers_.size() != before.numbers_.size()) return false;
  slopes_ = numbers_;
  for (size_t i = 0; i < slopes_.size(); ++i) slopes_[i] -= before.numbers_[i];
  return fragment_->can_move(slopes_);
}

std::optional<int64_t> Step::distance_to(const Step& other) const {
  if (structure_ != other.structure_ || slopes_.size() != other.numbers_.size())
    return std::nullopt;
  const size_t moving = std::ranges::find_if(slopes_, std::identity()) - slopes_.begin();
  const int64_t distance =
      moving < slopes_.size() ? (other.numbers_[moving] - numbers_[moving]) / slopes_[moving] : 1;
  for (size_t i = 0; i < slopes_.size(); ++i) {
    if (other.numbers_[i] != numbers_[i] + distance * slopes_[i]) return std::nullopt;
  }
  return distance;
}

bool Step::record(const Storages& storages, std::span<const int64_t> numbers,
                  bool writes_old) const {
  {
    const Operation operation("a step of generate", device_);
    std::vector<Value> arguments(old_count_);
    for (size_t i = 0; i < old_count_; ++i) {
      const auto type = fragment_->type_of_argument(i, numbers);
      if (!type) continue;
      Value& x = arguments[i] = Operation::read(slot_of(storages[i]));
      if (!x) x = ir::zeros(type->shape, type->dtype);
      if (x.dtype() != type->dtype || x.numel() != ir::product(type->shape)) return false;
      if (x.shape() != type->shape) x = reshape(x, type->shape);
    }
    runtime::Fragment::Recorded recorded;
    try {
      recorded = fragment_->record(arguments, numbers);
    } catch (const Error&) {
      return false;
    }
    if (!writes_old) recorded.checks.clear();
    for (Value& check : recorded.checks) ir::CheckSink::current().add(std::move(check));
    // Its cache is its own, so an update of that need not be undone if a check fails.
    for (size_t i = 0; i < written_.size(); ++i) {
      if (writes_old || written_[i] >= old_count_)
        Operation::fill(slot_of(storages[written_[i]]), std::move(recorded.results[i]));
    }
  }
  finish_op(device_, kStepOp);
  return true;
}

std::optional<Step::Tensors> Step::replay(const Tensors& inputs, int64_t distance) const {
  if (inputs.size() != input_count_) return std::nullopt;
  ir::Numbers numbers = numbers_, given;
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] += distance * slopes_[i];
  Storages storages(fixed_.size());
  for (size_t i = 0; i < fixed_.size(); ++i) {
    const auto& fixed = fixed_[i];
    if (!fixed) continue;
    storages[i] = c10::Storage(fixed->lock());
    if (!storages[i]) return std::nullopt;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    c10::Storage& storage = storages[tensors_[i].storage];
    if (inputs[i].scalar_type() != tensors_[i].layout.type ||
        (storage && !storage.is_alias_of(inputs[i].storage())))
      return std::nullopt;
    storage = inputs[i].storage();
    append_numbers(inputs[i], given);
  }
  std::span<const int64_t> rest = std::span(numbers).subspan(fragment_->numbers().size());
  if (given.size() > rest.size() || !std::ranges::equal(given, rest.first(given.size())))
    return std::nullopt;
  rest = rest.subspan(given.size());

  Tensors outputs;
  for (Described each : std::span(tensors_).subspan(input_count_)) {
    const size_t rank = each.layout.sizes.size();
    if (std::ranges::min(rest.first(2 + 2 * rank)) < 0) return std::nullopt;
    if (!storages[each.storage]) storages[each.storage] = new_storage(rest[0], device_);
    each.layout.offset = rest[1];
    std::ranges::copy(rest.subspan(2, rank), each.layout.sizes.begin());
    std::ranges::copy(rest.subspan(2 + rank, rank), each.layout.strides.begin());
    outputs.push_back(each.layout.over(storages[each.storage]));
    rest = rest.subspan(2 + 2 * rank);
  }
  return record(storages, numbers, /*writes_old=*/true) ? std::optional(std::move(outputs))
                                                        : std::nullopt;
}

}  // namespace tpu::device
