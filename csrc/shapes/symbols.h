// Which numbers of a trace vary from one occurrence of its structure to the next.
#pragma once

#include <optional>
#include <unordered_map>

#include "shapes/trace.h"

namespace tpu::shapes {

// A number that is known (zero or more) or a symbol (negative).
using Term = int64_t;
constexpr bool is_symbol(Term term) { return term < 0; }
constexpr int64_t symbol_index(Term term) { return ~term; }
constexpr Term symbol(int64_t index) { return ~index; }

// One term for each number of a trace. Numbers share a symbol if they were equal at every
// occurrence, so whatever an op requires to be equal has the same term. The numbers of a single
// occurrence are a pattern without symbols.
using Pattern = std::vector<Term>;

// The most specific pattern that matches all that `a` and `b` match.
Pattern generalise(const Pattern& a, const Pattern& b);

// The value of each symbol, if `numbers` match.
std::optional<Numbers> match(const Pattern& pattern, const Numbers& numbers);

// The inverse of `match`.
Numbers substitute(const Pattern& pattern, const Numbers& values);

// A pattern, read against the nodes of a trace.
class Symbols {
 public:
  Symbols(const Trace& trace, const Pattern& pattern);

  int64_t count() const { return std::ssize(factors_); }
  ir::Dims shape(int32_t position) const;
  ir::Dims offsets(int32_t position) const;

  // The terms whose product is `term`, most major first. A symbol has several if a reshape made
  // it by merging axes. Ones are left out.
  ir::Dims factors(Term term) const;
  ir::Dims factors(const ir::Dims& shape) const;
  // Whether `term` is a symbol that sizes some axis, and is not a product of others.
  bool is_free_size(Term term) const;
  // The positions of the nodes that pick the results of a Call.
  std::vector<int32_t> results_of(int32_t call) const;

 private:
  void learn_factors(ir::Dims a, ir::Dims b);

  const Trace& trace_;
  const Pattern& pattern_;
  std::vector<ir::Dims> factors_;
  std::vector<bool> is_size_;
  std::unordered_map<int32_t, std::vector<int32_t>> results_;
};

}  // namespace tpu::shapes
