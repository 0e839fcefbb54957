#include "shapes/buckets.h"

#include <bit>
#include <cmath>
#include <ranges>

#include "shapes/windows.h"

namespace tpu::shapes {

using namespace ir;

namespace {

// An axis is padded to at most twice its size, or to this.
constexpr int64_t kFreeCapacity = 128;
constexpr int64_t kSmallestCapacity = 16;
// Below this many elements, padding costs less than one more compile ever would.
constexpr double kNegligibleVolume = 1 << 16;
// Provided that its windows do no more multiplications than this.
constexpr double kNegligibleWork = 1 << 24;
// Several padded axes multiply their waste.
constexpr double kMostWaste = 32;
// Sizes this close, such as n and n + 1, change buckets together.
constexpr int64_t kNeighbourhood = 4;

int64_t most_capacity(int64_t size) { return std::max(2 * size, kFreeCapacity); }

// Powers of two, and four steps to each doubling once memory matters more than compiles.
int64_t bucket(int64_t size) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  const int64_t step = power > 4096 ? power / 8 : power;
  return (size + step - 1) / step * step;
}

// Eight steps to each doubling. So a capacity is a multiple of the strides that follow it, until
// those have made it small.
int64_t fine_bucket(double size) {
  const auto whole = static_cast<int64_t>(std::ceil(size));
  const auto step =
      static_cast<int64_t>(std::max<uint64_t>(std::bit_ceil<uint64_t>(whole) / 16, 1));
  return (whole + step - 1) / step * step;
}

double evaluate(const Numbers& factors, const Numbers& sizes) {
  double result = 1;
  for (const Term term : factors)
    result *= static_cast<double>(is_symbol(term) ? sizes.at(symbol_index(term)) : term);
  return result;
}

double evaluate(const std::vector<Numbers>& products, const Numbers& sizes) {
  double total = 0;
  for (const Numbers& factors : products) total += evaluate(factors, sizes);
  return total;
}

// A free size: what it is, and how it got there from the previous occurrence.
struct Size {
  int64_t value = 0, change = 0, highest = 0;
  // It is appended to: it now is what the result of a concatenation then was.
  bool growing = false;

  bool moves_with(const Size& other) const {
    return other.value > 0 && change == other.change &&
           std::abs(value - other.value) <= kNeighbourhood;
  }
};

// One for each symbol; those that are not free sizes stay zero.
std::vector<Size> observe_sizes(const Trace& trace, const Symbols& symbols,
                                const Occurrences& seen) {
  const Numbers &numbers = seen.numbers, &previous = seen.previous;
  std::vector<Size> sizes(symbols.count());
  for (int32_t at = 0; at < trace.size(); ++at) {
    const Node& node = trace[at];
    const Dims shape = symbols.shape(at);
    for (int64_t axis = 0; axis < shape.size(); ++axis) {
      if (!symbols.is_free_size(shape[axis])) continue;
      Size& size = sizes[symbol_index(shape[axis])];
      size.value = numbers[trace.first_number(at) + axis];
      size.highest =
          std::max({size.highest, size.value,
                    seen.highest.empty() ? 0 : seen.highest[trace.first_number(at) + axis]});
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

// One axis at one scale, as in the short convolutions of a language model, does well with buckets.
bool needs_fitting(const Windows& windows, const Numbers& values) {
  if (windows.along.empty()) return false;
  const auto [least, most] = std::ranges::minmax(
      windows.along | std::views::transform([&](Term term) { return values[symbol_index(term)]; }));
  return windows.rank > 1 || most - least > kNeighbourhood;
}

// With few occurrences, the next may well be the largest yet.
double ceiling_of(const Size& size, int64_t occurrences) {
  return static_cast<double>(size.highest) * (1 + 1 / static_cast<double>(occurrences));
}

// The windows' sizes get as much room as most of the budget pays for, so that some is left for
// smaller pictures. No size gets much more than it has ever needed.
void fit(Padding& padding, const Symbols& symbols, const std::vector<Size>& sizes,
         const Windows& windows, const Numbers& values, const Numbers& inherited,
         int64_t occurrences) {
  constexpr double kShareOfBudget = 0.8;
  constexpr int kTrials = 32;
  constexpr int64_t kLargestCoarse = 64;
  const auto slides = [&](size_t i) {
    return windows.sizes.contains(symbol(static_cast<int64_t>(i)));
  };
  padding.work = windows.work;
  // What is appended to must keep to the buckets, as must the sizes that move with it.
  const bool any_grows = std::ranges::any_of(sizes, &Size::growing);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i].value == 0 || (inherited[i] == 0 && !slides(i) && any_grows)) continue;
    const int64_t most = fine_bucket(std::min(ceiling_of(sizes[i], occurrences),
                                              static_cast<double>(most_capacity(sizes[i].value))));
    padding.capacities[i] = inherited[i] > 0         ? inherited[i]
                            : most <= kLargestCoarse ? bucket(most)
                                                     : most;
  }
  for (int trial = kTrials; trial >= 0; --trial) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (inherited[i] > 0 || !slides(i)) continue;
      const double scaled =
          static_cast<double>(values[i]) * std::exp2(static_cast<double>(trial) / kTrials);
      // One that grows has always just reached its highest.
      const double most = sizes[i].growing ? scaled : ceiling_of(sizes[i], occurrences);
      padding.capacities[i] = fine_bucket(std::min(scaled, most));
    }
    const auto [padded, exact, allowed] = padding.work_for(values, inherited);
    if (exact == 0 || padded == allowed ||
        padded <= exact * std::pow(allowed / exact, kShareOfBudget))
      break;
  }
  for (int64_t i = 0; i < symbols.count(); ++i) {
    const auto is_fitted = [&](Term term) {
      return is_symbol(term) && (inherited[symbol_index(term)] > 0 || windows.sizes.contains(term));
    };
    padding.fitted.push_back(std::ranges::any_of(symbols.factors(symbol(i)), is_fitted));
  }
}

}  // namespace

double Padding::volume(const Numbers& sizes) const { return evaluate(largest, sizes); }

bool Padding::holds(const Numbers& values) const {
  if (values.size() < capacities.size()) return false;
  if (!values.empty() && std::ranges::max(values) > kLargestNumber) return false;
  for (size_t i = 0; i < capacities.size(); ++i) {
    // Fitted sizes are judged by their work, and the others must not stand in their way.
    const int64_t most = fitted.empty()   ? most_capacity(values[i])
                         : fitted[i] != 0 ? capacities[i]
                                          : most_capacity(2 * values[i]);
    if (capacities[i] > 0 && (values[i] <= 0 || values[i] > capacities[i] || capacities[i] > most))
      return false;
  }
  const double padded = volume(capacities);
  return padded <= std::max(kNegligibleVolume, kMostWaste * volume(values)) &&
         padded < 2 * kLargestNumber;
}

std::optional<Numbers> Padding::cover(const Numbers& numbers) const {
  auto values = match(pattern, numbers);
  return values && values->size() == capacities.size() && holds(*values) ? values : std::nullopt;
}

// Twice the work for one or two axes, and the same share again for each further one that varies.
Padding::Work Padding::work_for(const Numbers& values, const Numbers& inherited) const {
  Numbers sizes = values;
  for (size_t i = 0; i < inherited.size(); ++i) sizes[i] = std::max(sizes[i], inherited[i]);
  int64_t axes = 2;
  for (const Numbers& factors : work)
    axes = std::max<int64_t>(axes, std::ranges::count_if(factors, is_symbol));
  const double exact = evaluate(work, sizes), padded = evaluate(work, capacities);
  const bool is_negligible = padded <= kNegligibleWork && volume(capacities) <= kNegligibleVolume;
  return {padded, exact,
          std::max(exact * std::exp2(static_cast<double>(axes) / 2), is_negligible ? padded : 0)};
}

Hash Padding::hash() const { return Hash().add_all(pattern).add_all(capacities); }

Numbers inherited_capacities(const Pattern& pattern, const std::vector<Given>& given,
                             size_t count) {
  Numbers capacities(count);
  for (const auto [number, capacity] : given) {
    const Term term = pattern[number];
    if (is_symbol(term) && symbol_index(term) < std::ssize(capacities) &&
        capacities[symbol_index(term)] == 0)
      capacities[symbol_index(term)] = capacity;
  }
  return capacities;
}

std::optional<Padding> choose_padding(const Trace& trace, const Pattern& pattern,
                                      const Occurrences& seen) {
  const Symbols symbols(trace, pattern);
  const auto values = match(pattern, seen.numbers);
  if (!values || values->empty() || std::ranges::max(pattern) > kLargestNumber) return std::nullopt;
  const std::vector<Size> sizes = observe_sizes(trace, symbols, seen);
  Numbers inherited = inherited_capacities(pattern, seen.given, sizes.size());
  for (int64_t i = 0; i < symbols.count(); ++i) {
    // A size of zero has no element for its padding to follow.
    if (symbols.is_free_size(symbol(i)) && sizes[i].value == 0) return std::nullopt;
    if (!symbols.is_free_size(symbol(i))) inherited[i] = 0;
  }
  const Windows windows(trace, symbols);

  const bool inherits = std::ranges::max(inherited) > 0;
  const auto bucketed = [&](Floors floors) {
    Padding padding{pattern, choose_capacities(sizes, floors)};
    padding.largest = find_largest(trace, symbols, padding.capacities);
    return padding;
  };

  // The most generous first, since it is the last to need another compile.
  for (int64_t floor = kFreeCapacity; floor > kSmallestCapacity && !inherits; floor /= 2) {
    Padding padding = bucketed({kFreeCapacity, floor});
    if (padding.volume(padding.capacities) <= kNegligibleVolume &&
        evaluate(windows.work, padding.capacities) <= kNegligibleWork && padding.holds(*values))
      return padding;
  }
  if (!inherits && !needs_fitting(windows, *values)) {
    for (const Floors floors : {Floors{kFreeCapacity, kSmallestCapacity},
                                Floors{kSmallestCapacity, kSmallestCapacity}, Floors{1, 1}}) {
      if (Padding padding = bucketed(floors); padding.holds(*values)) return padding;
    }
    return std::nullopt;
  }

  Padding padding = bucketed({kFreeCapacity, kSmallestCapacity});
  fit(padding, symbols, sizes, windows, *values, inherited, seen.count);
  padding.largest = find_largest(trace, symbols, padding.capacities);
  return padding.holds(*values) ? std::optional(std::move(padding)) : std::nullopt;
}

std::vector<uint32_t> fitted_axes(const Trace& trace, const Pattern& pattern, const Numbers& fitted,
                                  const std::vector<int32_t>& positions) {
  std::vector<uint32_t> all;
  all.reserve(positions.size());
  for (const int32_t at : positions) {
    uint32_t& bits = all.emplace_back();
    for (int64_t axis = 0; axis < std::min<int64_t>(trace[at].shape.size(), 32); ++axis) {
      const Term term = pattern[trace.first_number(at) + axis];
      if (is_symbol(term) && symbol_index(term) < std::ssize(fitted) &&
          fitted[symbol_index(term)] != 0)
        bits |= 1U << axis;
    }
  }
  return all;
}

}  // namespace tpu::shapes
