// How much room a padded program gives to each size that varies.
#pragma once

#include "shapes/symbols.h"

namespace tpu::shapes {

struct Padding {
  Pattern pattern;
  // For each symbol that is a free size, the most that the program holds; otherwise 0.
  Numbers capacities;
  // The factors of the largest value that is padded, which stands for the program's cost.
  Numbers largest;

  // The values of the symbols, if a program with this padding should run `numbers`.
  std::optional<Numbers> cover(const Numbers& numbers) const;
  // The elements of the largest value, when the symbols are `sizes`.
  double volume(const Numbers& sizes) const;
  Hash hash() const;
};

// For `numbers`, which need not be those of the trace. `previous` are those of the occurrence
// before, or empty. Gives nothing if `pattern` has no symbol or no padding would be worth running.
std::optional<Padding> choose_padding(const Trace& trace, const Pattern& pattern,
                                      const Numbers& numbers, const Numbers& previous);

}  // namespace tpu::shapes
