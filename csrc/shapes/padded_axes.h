#pragma once

#include <map>

#include "shapes/symbols.h"

namespace tpu::shapes {

// How axes of symbolic size lie in a program of static shapes.
//
// A free size has a capacity, and its elements come first. An axis merged from several keeps
// the padding of each factor in place, so that merging and splitting move no data; compact()
// gives the form with the elements first, which is what ops that count positions need.
// Padding may hold anything, NaN included.
class PaddedAxes {
 public:
  // `values` gives each symbol's value in the running program.
  PaddedAxes(const Symbols& symbols, const Numbers& capacities, std::vector<ir::Value> values)
      : symbols_(symbols), capacities_(capacities), values_(std::move(values)) {}

  int64_t capacity(Term term) const;
  ir::Dims capacities(const ir::Dims& shape) const;
  ir::Value value(Term term) const;

  // For each slot of an axis: its logical position, and whether it holds an element.
  ir::Value positions(Term term) const;
  ir::Value occupied(Term term) const;

  // In each of these, `shape` is the symbolic shape of `x`.
  // Puts `fill`, of rank 0, into the padding along `axes`.
  ir::Value mask(const ir::Value& x, const ir::Dims& shape, const ir::Dims& axes,
                 const ir::Value& fill) const;
  ir::Value mask(const ir::Value& x, const ir::Dims& shape, const ir::Value& fill) const;
  ir::Value compact(const ir::Value& x, const ir::Dims& shape, const ir::Dims& axes) const;
  ir::Value compact(const ir::Value& x, const ir::Dims& shape) const;
  // The inverse of compact.
  ir::Value spread(const ir::Value& x, const ir::Dims& shape, const ir::Dims& axes) const;
  ir::Value spread(const ir::Value& x, const ir::Dims& shape) const;
  // The slot that holds logical position `index` of an axis.
  ir::Value slot_of(const ir::Value& index, Term term) const;

  // Splits `index` into digits of the given radices, most major first, and joins them again.
  static ir::Values to_digits(ir::Value index, const ir::Values& radices);
  static ir::Value from_digits(const ir::Values& digits, const ir::Values& radices);
  ir::Values values(const ir::Dims& terms) const;

 private:
  bool interleaved(Term term) const;
  ir::Values constant_capacities(const ir::Dims& terms) const;
  ir::Value slots(Term term) const;

  const Symbols& symbols_;
  const Numbers& capacities_;
  std::vector<ir::Value> values_;
  mutable std::map<Term, ir::Value> occupied_;
};

}  // namespace tpu::shapes
