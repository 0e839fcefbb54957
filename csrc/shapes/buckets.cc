#include "shapes/buckets.h"

#include <bit>

namespace tpu::shapes {

using namespace ir;

namespace {

// An axis is padded to at most twice its size, or to this.
constexpr int64_t kFreeCapacity = 128;
constexpr int64_t kSmallestCapacity = 16;
// Below this many elements, padding costs less than one more compile ever would.
constexpr double kNegligibleVolume = 1 << 16;
// Several padded axes multiply their waste.
constexpr double kMostWaste = 32;
// Sizes this close, such as n and n + 1, change buckets together.
constexpr int64_t kNeighbourhood = 4;
// Padded programs count positions in 32 bits.
constexpr int64_t kLargestNumber = int64_t{1} << 29;

int64_t most_capacity(int64_t size) { return std::max(2 * size, kFreeCapacity); }

// Powers of two, and four steps to each doubling once memory matters more than compiles.
int64_t bucket(int64_t size) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  const int64_t step = power > 4096 ? power / 8 : power;
  return (size + step - 1) / step * step;
}

// A free size: what it is, and how it got there from the previous occurrence.
struct Size {
  int64_t value = 0, change = 0;
  // It is appended to: it now is what the result of a concatenation then was.
  bool growing = false;

  bool moves_with(const Size& other) const {
    return other.value > 0 && change == other.change &&
           std::abs(value - other.value) <= kNeighbourhood;
  }
};

// One for each symbol; those that are not free sizes stay zero.
std::vector<Size> observe_sizes(const Trace& trace, const Symbols& symbols, const Numbers& numbers,
                                const Numbers& previous) {
  std::vector<Size> sizes(symbols.count());
  for (int32_t at = 0; at < trace.size(); ++at) {
    const Node& node = trace[at];
    const Dims shape = symbols.shape(at);
    for (int64_t axis = 0; axis < shape.size(); ++axis) {
      if (!symbols.is_free_size(shape[axis])) continue;
      Size& size = sizes[symbol_index(shape[axis])];
      size.value = numbers[trace.first_number(at) + axis];
      if (previous.empty()) continue;
      const int64_t before = previous[trace.first_number(at) + axis];
      size.change = size.value - before;
      if (node.op == Op::Concat && node.as<attr::Concat>().axis == axis &&
          numbers[trace.first_number(trace.operands(at)[0]) + axis] == before) {
        size.growing = true;
      }
    }
  }
  return sizes;
}

// The least capacity of a size that grows, and of any other.
struct Floors {
  int64_t growing, other;
};

Numbers choose_capacities(const std::vector<Size>& sizes, Floors floors) {
  Numbers capacities(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    for (const Size& other : sizes) {
      if (sizes[i].value == 0 || !sizes[i].moves_with(other)) continue;
      const int64_t wanted =
          std::max(bucket(other.value), other.growing ? floors.growing : floors.other);
      if (wanted <= most_capacity(sizes[i].value)) capacities[i] = std::max(capacities[i], wanted);
    }
  }
  return capacities;
}

Numbers find_largest(const Trace& trace, const Symbols& symbols, const Numbers& capacities) {
  Padding largest;
  for (int32_t at = 0; at < trace.size(); ++at) {
    const Dims factors = symbols.factors(symbols.shape(at));
    if (std::ranges::none_of(factors, is_symbol)) continue;
    Padding candidate{.largest = Numbers(factors.begin(), factors.end())};
    if (candidate.volume(capacities) > largest.volume(capacities)) largest = std::move(candidate);
  }
  return largest.largest;
}

}  // namespace

double Padding::volume(const Numbers& sizes) const {
  double elements = 1;
  for (const Term term : largest) {
    elements *= static_cast<double>(is_symbol(term) ? sizes.at(symbol_index(term)) : term);
  }
  return elements;
}

std::optional<Numbers> Padding::cover(const Numbers& numbers) const {
  auto values = match(pattern, numbers);
  if (!values || values->size() != capacities.size()) return std::nullopt;
  for (size_t i = 0; i < capacities.size(); ++i) {
    const int64_t value = (*values)[i];
    const bool fits = value > 0 && value <= capacities[i] && capacities[i] <= most_capacity(value);
    if (value > kLargestNumber || (capacities[i] > 0 && !fits)) return std::nullopt;
  }
  const double padded = volume(capacities);
  if (padded > std::max(kNegligibleVolume, kMostWaste * volume(*values))) return std::nullopt;
  return padded < 2 * kLargestNumber ? values : std::nullopt;
}

Hash Padding::hash() const { return Hash().add_all(pattern).add_all(capacities); }

std::optional<Padding> choose_padding(const Trace& trace, const Pattern& pattern,
                                      const Numbers& numbers, const Numbers& previous) {
  const Symbols symbols(trace, pattern);
  const auto values = match(pattern, numbers);
  if (!values || values->empty() || std::ranges::max(pattern) > kLargestNumber) return std::nullopt;
  const std::vector<Size> sizes = observe_sizes(trace, symbols, numbers, previous);
  // A size of zero has no element for its padding to follow.
  for (int64_t i = 0; i < symbols.count(); ++i) {
    if (symbols.is_free_size(symbol(i)) && sizes[i].value == 0) return std::nullopt;
  }

  // The most generous first, since it is the last to need another compile.
  for (const Floors floors :
       {Floors{kFreeCapacity, kFreeCapacity}, Floors{kFreeCapacity, kSmallestCapacity},
        Floors{kSmallestCapacity, kSmallestCapacity}, Floors{1, 1}}) {
    Padding padding{pattern, choose_capacities(sizes, floors)};
    padding.largest = find_largest(trace, symbols, padding.capacities);
    if (floors.other == kFreeCapacity && padding.volume(padding.capacities) > kNegligibleVolume)
      continue;
    if (padding.cover(numbers)) return padding;
  }
  return std::nullopt;
}

}  // namespace tpu::shapes
