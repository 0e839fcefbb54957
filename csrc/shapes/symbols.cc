#include "shapes/symbols.h"

#include <map>
#include <ranges>

namespace tpu::shapes {

using namespace ir;

namespace {

// Divides both products by the factors that they end with.
void cancel_trailing_factors(Dims& a, Dims& b) {
  while (!a.empty() && !b.empty()) {
    if (a.back() == b.back()) {
      a.pop_back();
      b.pop_back();
      continue;
    }
    Dims& larger = a.back() > b.back() ? a : b;
    Dims& smaller = a.back() > b.back() ? b : a;
    if (smaller.back() <= 0 || larger.back() % smaller.back() != 0) return;
    larger.back() /= smaller.back();
    smaller.pop_back();
  }
}

}  // namespace

Pattern generalise(const Pattern& a, const Pattern& b) {
  std::map<std::pair<Term, Term>, Term> symbols;
  Pattern result = a;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] && !is_symbol(a[i])) continue;
    result[i] = symbols.try_emplace({a[i], b[i]}, symbol(std::ssize(symbols))).first->second;
  }
  return result;
}

std::optional<Numbers> match(const Pattern& pattern, const Numbers& numbers) {
  if (pattern.size() != numbers.size()) return std::nullopt;
  constexpr int64_t kUnseen = INT64_MIN;
  Numbers values;
  for (size_t i = 0; i < pattern.size(); ++i) {
    Term expected = pattern[i];
    if (is_symbol(expected)) {
      const int64_t index = symbol_index(expected);
      if (index >= std::ssize(values)) values.resize(index + 1, kUnseen);
      if (values[index] == kUnseen) values[index] = numbers[i];
      expected = values[index];
    }
    if (numbers[i] != expected) return std::nullopt;
  }
  return values;
}

Numbers substitute(const Pattern& pattern, const Numbers& values) {
  Numbers numbers = pattern;
  for (int64_t& number : numbers)
    number = is_symbol(number) ? values.at(symbol_index(number)) : number;
  return numbers;
}

Symbols::Symbols(const Trace& trace, const Pattern& pattern) : trace_(trace), pattern_(pattern) {
  const Term last = pattern.empty() ? 0 : std::ranges::min(pattern);
  factors_.resize(is_symbol(last) ? symbol_index(last) + 1 : 0);
  is_size_.resize(factors_.size());
  if (factors_.empty()) return;
  for (int32_t at = 0; at < trace.size(); ++at) {
    for (const Term term : shape(at)) {
      if (is_symbol(term)) is_size_[symbol_index(term)] = true;
    }
    if (trace[at].op == Op::Result && trace[at].operands[0]->op == Op::Call)
      results_[trace.operands(at)[0]].push_back(at);
    if (trace[at].op == Op::Reshape) {
      learn_factors(factors(shape(trace.operands(at)[0])), factors(shape(at)));
    }
  }
}

Dims Symbols::shape(int32_t position) const {
  const auto first = pattern_.begin() + trace_.first_number(position);
  return {first, first + trace_[position].shape.size()};
}

Dims Symbols::offsets(int32_t position) const {
  const auto first =
      pattern_.begin() + trace_.first_number(position) + trace_[position].shape.size();
  return {first, first + trace_[position].shape.size()};
}

Dims Symbols::factors(Term term) const { return factors(Dims{term}); }

Dims Symbols::factors(const Dims& shape) const {
  Dims result;
  Dims unread(std::make_reverse_iterator(shape.end()), std::make_reverse_iterator(shape.begin()));
  while (!unread.empty()) {
    const Term term = unread.back();
    unread.pop_back();
    if (is_symbol(term) && !factors_[symbol_index(term)].empty()) {
      for (const Term factor : factors_[symbol_index(term)] | std::views::reverse) {
        unread.push_back(factor);
      }
    } else if (!is_symbol(term) && !result.empty() && !is_symbol(result.back())) {
      result.back() *= term;
    } else if (term != 1) {
      result.push_back(term);
    }
  }
  return result;
}

bool Symbols::is_free_size(Term term) const {
  return is_symbol(term) && is_size_[symbol_index(term)] && factors_[symbol_index(term)].empty();
}

std::vector<int32_t> Symbols::results_of(int32_t call) const {
  const auto found = results_.find(call);
  return found != results_.end() ? found->second : std::vector<int32_t>();
}

// The two sides of a reshape have the same product in every valid trace. If cancelling leaves
// one symbol on a side, that symbol is the product of the other side, with no check at launch.
void Symbols::learn_factors(Dims a, Dims b) {
  if (a.contains(0) || b.contains(0)) return;
  for (int end = 0; end < 2; ++end) {
    cancel_trailing_factors(a, b);
    std::ranges::reverse(a);
    std::ranges::reverse(b);
  }
  if (a.size() != 1) std::swap(a, b);
  if (a.size() == 1 && is_symbol(a[0]) && b.size() > 1 && !b.contains(a[0])) {
    factors_[symbol_index(a[0])] = std::move(b);
  }
}

}  // namespace tpu::shapes
