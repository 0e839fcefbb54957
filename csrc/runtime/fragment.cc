#include "runtime/fragment.h"

#include <bit>
#include <cmath>

#include "ir/build/builder.h"
#include "ir/graph.h"
#include "ir/node_memory.h"
#include "runtime/transfer.h"

namespace tpu::runtime {
namespace {

using namespace ir;

std::vector<Value> joined(std::vector<Value> first, const std::vector<Value>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::optional<int64_t> whole_number(const Node& scalar) {
  // Float32 has every whole number up to here.
  constexpr int64_t kLargest = 1 << 24;
  const uint64_t bits = scalar.as<attr::Literal>().bits;
  const auto low = static_cast<uint32_t>(bits);
  const double number = scalar.dtype == DType::F64   ? std::bit_cast<double>(bits)
                        : scalar.dtype == DType::F32 ? std::bit_cast<float>(low)
                        : scalar.dtype == DType::S32
                            ? static_cast<int32_t>(low)
                            : static_cast<double>(static_cast<int64_t>(bits));
  const bool is_whole = std::abs(number) < kLargest && number == std::trunc(number) &&
                        (number != 0 || !std::signbit(number));
  return is_whole ? std::optional(static_cast<int64_t>(number)) : std::nullopt;
}

bool has_sizes_in_attributes(Op op) {
  return op == Op::Convolve || op == Op::Pool || op == Op::ArgPool || op == Op::Call ||
         has_regions(op);
}

}  // namespace

Fragment::Fragment(const std::vector<Value>& placeholders, const std::vector<Value>& results,
                   const Capture& capture)
    : trace_(joined(results, capture.kept)),
      order_(trace_.recording_order()),
      numbers_(trace_.numbers()),
      scalar_numbers_(trace_.size(), -1) {
  std::unordered_map<const Node*, int32_t> leaves;
  for (const int32_t at : trace_.inputs()) leaves[&trace_[at]] = at;
  for (const int32_t at : trace_.scalars()) {
    leaves[&trace_[at]] = at;
    if (const auto number = whole_number(trace_[at])) {
      scalar_numbers_[at] = static_cast<int32_t>(numbers_.size());
      numbers_.push_back(*number);
    }
  }
  const auto position = [&](const Value& leaf) {
    const auto found = leaves.find(leaf.node());
    return found != leaves.end() ? found->second : -1;
  };
  for (const Value& placeholder : placeholders) arguments_.push_back(position(placeholder));
  for (const Value& result : results)
    results_.push_back(trace_.output_positions()[trace_.output_index(result.node())]);
  for (const Capture::Key& key : capture.keys)
    keys_.push_back({position(key.low), position(key.high), key.next});
}

Hash Fragment::structure() const {
  Hash hash = Hash(trace_.structure())
                  .add(trace_.functions())
                  .add_all(arguments_)
                  .add_all(results_)
                  .add_all(scalar_numbers_);
  for (const int32_t at : trace_.scalars()) {
    if (scalar_numbers_[at] < 0) hash.add(trace_[at].as<attr::Literal>().bits);
  }
  const std::unordered_set<int32_t> arguments(arguments_.begin(), arguments_.end());
  for (const int32_t at : trace_.inputs()) {
    if (arguments.contains(at)) continue;
    const Value constant(&trace_[at]);
    std::string bytes(constant.bytes(), 0);
    if (const HostBytes elements = data_of(constant.node()).elements()) {
      std::memcpy(bytes.data(), elements.get(), bytes.size());
    } else {
      copy_to_host(constant, bytes.data());
    }
    hash.add(bytes);
  }
  return hash;
}

bool Fragment::can_move(std::span<const int64_t> slopes) const {
  const auto moves = [&](int32_t at) {
    return std::ranges::any_of(dims_at(at, 0, slopes), std::identity());
  };
  for (int32_t at = 0; at < trace_.size(); ++at) {
    if (has_sizes_in_attributes(trace_[at].op) && std::ranges::any_of(trace_.operands(at), moves))
      return false;
    const bool is_fixed = trace_.depth(at) > 0 || has_sizes_in_attributes(trace_[at].op) ||
                          (trace_[at].op == Op::Data && std::ranges::count(arguments_, at) == 0);
    if (is_fixed && moves(at)) return false;
  }
  return true;
}

Dims Fragment::dims_at(int32_t position, int64_t skipped, std::span<const int64_t> numbers) const {
  const auto first = numbers.begin() + trace_.first_number(position) + skipped;
  return {first, first + trace_[position].shape.size()};
}

std::optional<Type> Fragment::type_of_argument(size_t index,
                                               std::span<const int64_t> numbers) const {
  const int32_t at = arguments_[index];
  return at < 0 ? std::nullopt : std::optional(Type{trace_[at].dtype, dims_at(at, 0, numbers)});
}

// Views go through their builders, which check them, and fold them into the views of arguments.
Value Fragment::rebuild(int32_t position, Values operands, std::span<const int64_t> numbers) const {
  const Node& node = trace_[position];
  Dims shape = dims_at(position, 0, numbers);
  const bool is_same = shape == node.shape;
  for (int64_t axis = 0; !is_same && axis < shape.size(); ++axis)
    TPU_REQUIRE(shape[axis] > 1 || shape[axis] == node.shape[axis], "a size has become ",
                shape[axis]);
  switch (node.op) {
    case Op::Scalar: {
      const int32_t index = scalar_numbers_[position];
      return index < 0 || numbers[index] == numbers_[index]
                 ? Value(&node)
                 : integer_scalar(numbers[index], node.dtype);
    }
    case Op::Data:
    case Op::Constant:
      return Value(&node);
    case Op::Reshape:
      return reshape(operands[0], shape);
    case Op::Transpose:
      return transpose(operands[0], node.as<attr::Transpose>().permutation);
    case Op::Broadcast:
      return broadcast(operands[0], shape, node.as<attr::Broadcast>().axes);
    case Op::Slice:
      return slice(operands[0], dims_at(position, shape.size(), numbers), shape);
    case Op::Update:
      return update(operands[0], operands[1], dims_at(position, shape.size(), numbers));
    default:
      return make(node.op, node.dtype, std::move(shape), std::move(operands), node.attributes);
  }
}

Fragment::Recorded Fragment::record(const std::vector<Value>& arguments,
                                    std::span<const int64_t> numbers) const {
  std::vector<Value> values(trace_.size());
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (arguments_[i] >= 0) values[arguments_[i]] = arguments[i];
  }
  for (const Key& key : keys_) {
    const Values words = Executor::current().random_key(key.next);
    if (key.low >= 0) values[key.low] = words[0];
    if (key.high >= 0) values[key.high] = words[1];
  }
  Recorded recorded;
  for (size_t i = 0; i < order_.size(); ++i) {
    // The device's work has usually emptied the caches since the last time.
    constexpr size_t kAhead = 8;
    if (i + kAhead < order_.size()) prefetch(&trace_[order_[i + kAhead]]);
    const int32_t at = order_[i];
    if (values[at]) continue;
    const OriginScope origin(trace_[at].origin);
    Values operands;
    for (const int32_t operand : trace_.operands(at)) operands.push_back(values[operand]);
    values[at] = rebuild(at, std::move(operands), numbers);
    if (trace_[at].op == Op::Check) recorded.checks.push_back(values[at]);
  }
  recorded.results.reserve(results_.size());
  for (const int32_t at : results_) recorded.results.push_back(values[at]);
  return recorded;
}

}  // namespace tpu::runtime
