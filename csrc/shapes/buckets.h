// How much room a padded program gives to each size that varies.
//
// Most sizes get a *bucket*, which depends on the size alone, so programs that pass values to each
// other agree on it by themselves. Buckets are too coarse for a picture, whose two axes multiply
// their waste, and each stride of a network would give them thresholds of its own. So the sizes
// along which windows slide are *fitted*: they all get room in one proportion, within a budget of
// work. Such a capacity follows from a program's history. Therefore a buffer says which of its
// axes are fitted, and a program that reads it takes those capacities over.
#pragma once

#include "shapes/symbols.h"

namespace tpu::shapes {

// Padded programs count positions in 32 bits.
inline constexpr int64_t kLargestNumber = int64_t{1} << 29;

// The capacity that an input has for one of a trace's numbers.
struct Given {
  int32_t number;
  int64_t capacity;
};

struct Padding {
  Pattern pattern;
  // For each symbol that is a free size, the most that the program holds; otherwise 0.
  Numbers capacities;
  // The factors of the largest value that is padded, which stands for the program's cost.
  Numbers largest;
  // For each symbol, whether it is fitted or has a factor that is. Empty if none is.
  Numbers fitted;
  // The work of the windows along fitted sizes, as a sum of products of terms.
  std::vector<Numbers> work;

  // Whether it has room for these values of its first symbols, and not absurdly much.
  bool holds(const Numbers& values) const;
  // The values of the symbols, if `numbers` match and it holds them.
  std::optional<Numbers> cover(const Numbers& numbers) const;
  // The elements of the largest value, when the symbols are `sizes`.
  double volume(const Numbers& sizes) const;
  // The work of its windows, of those for the real sizes, and the most that is allowed for these.
  struct Work {
    double padded, exact, allowed;
  };
  // The symbols that have a capacity in `inherited` count at that, as their waste is another's.
  Work work_for(const Numbers& values, const Numbers& inherited) const;
  Hash hash() const;
};

// For each symbol of `pattern` up to `count`, the first capacity that is given for it, or 0.
Numbers inherited_capacities(const Pattern& pattern, const std::vector<Given>& given, size_t count);

// What is known of the numbers of a structure. All but the first may be empty.
struct Occurrences {
  // Those to make room for, and those of the occurrence before.
  Numbers numbers, previous;
  // The greatest so far of each, out of this many.
  Numbers highest;
  int64_t count = 1;
  std::vector<Given> given;
};

// The numbers need not be those of the trace. Gives nothing if `pattern` has no symbol or no
// padding would be worth running.
std::optional<Padding> choose_padding(const Trace& trace, const Pattern& pattern,
                                      const Occurrences& seen);

// For each of these nodes, the bits of its axes that are fitted.
std::vector<uint32_t> fitted_axes(const Trace& trace, const Pattern& pattern, const Numbers& fitted,
                                  const std::vector<int32_t>& positions);

}  // namespace tpu::shapes
