#pragma once

#include <map>

#include "shapes/symbols.h"

namespace tpu::ir {

// How axes of symbolic size lie in a program of static shapes.
//
// A free size has a capacity, and its elements come first. An axis merged from several keeps
// the padding of each factor in place, so that merging and splitting move no data; compact()
// gives the form with the elements first, which is what ops that count positions need.
// Padding may hold anything, NaN included.
class PaddedAxes {
 public:
  // `values` gives each symbol's value in the running program.
  PaddedAxes(const Symbols& symbols, const Numbers& capacities, std::vector<Value> values)
      : symbols_(symbols), capacities_(capacities), values_(std::move(values)) {}

  int64_t capacity(Term term) const;
  Dims capacities(const Dims& shape) const;
  Value value(Term term) const;

  // For each slot of an axis: its logical position, and whether it holds an element.
  Value positions(Term term) const;
  Value occupied(Term term) const;

  // In each of these, `shape` is the symbolic shape of `x`.
  // Puts `fill`, of rank 0, into the padding along `axes`.
  Value mask(const Value& x, const Dims& shape, const Dims& axes, const Value& fill) const;
  Value mask(const Value& x, const Dims& shape, const Value& fill) const;
  Value compact(const Value& x, const Dims& shape, const Dims& axes) const;
  Value compact(const Value& x, const Dims& shape) const;
  // The inverse of compact.
  Value spread(const Value& x, const Dims& shape, const Dims& axes) const;
  Value spread(const Value& x, const Dims& shape) const;
  // The slot that holds logical position `index` of an axis.
  Value slot_of(const Value& index, Term term) const;

  // Splits `index` into digits of the given radices, most major first, and joins them again.
  static Values to_digits(Value index, const Values& radices);
  static Value from_digits(const Values& digits, const Values& radices);
  Values values(const Dims& terms) const;

 private:
  bool interleaved(Term term) const;
  Values constant_capacities(const Dims& terms) const;
  Value slots(Term term) const;

  const Symbols& symbols_;
  const Numbers& capacities_;
  std::vector<Value> values_;
  mutable std::map<Term, Value> occupied_;
};

}  // namespace tpu::ir
